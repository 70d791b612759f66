"""The bundled plug-ins. agent.py loads each file or package in this folder."""
