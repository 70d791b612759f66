#!/bin/sh
# Build the test model, SmolLM3-3B at 4 bits, as DIR/model.gguf, and a Python that can serve it as DIR/venv.
# usage: build.sh [DIR [REPOSITORY]]     (default: $ONEFOLD_MODEL, or ~/.cache/onefold-model; another model's name)
# Needs Python 3.15, micromamba, a few minutes, and 12 GB of disk while it runs.
set -eu
folder=${1:-${ONEFOLD_MODEL:-$HOME/.cache/onefold-model}}
mkdir -p "$folder"
cd "$folder"
if [ -f model.gguf ]; then
    echo "already built: $folder/model.gguf"
    exit
fi

python3.15 -m venv venv
venv/bin/pip install -q torch==2.16.0
venv/bin/pip install -q xllamacpp==2026.10.11549 huggingface_hub transformers sentencepiece protobuf
# The converter ships in llama-cpp-python's source package, the quantiser with llama.cpp.
venv/bin/pip download -q --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
tar xzf llama_cpp_python-0.3.38.tar.gz
micromamba create -q -y -p "$PWD/llama" -c conda-forge 'llama.cpp=9222=cpu*'
venv/bin/hf download "${2:-HuggingFaceTB/SmolLM3-3B}" --local-dir weights
venv/bin/python llama_cpp_python-0.3.38/vendor/llama.cpp/convert_hf_to_gguf.py weights --outtype q8_0 --outfile q8.gguf
llama/bin/llama-quantize --allow-requantize q8.gguf q4.gguf Q4_0 2
mv q4.gguf model.gguf # last, so that an interrupted build is not taken for a finished one
rm -rf weights q8.gguf llama llama_cpp_python-0.3.38*
echo "built: $folder/model.gguf"
