"""A registry on loopback for cargo and Go. It serves real packages, from Debian's copies of their sources."""

import hashlib
import io
import json
import tarfile
import tomllib
import zipfile

from loopback import Http, Site
from peers import ROOT

DEBIAN = ROOT / "debian"
CRATE = "regex-syntax"
MODULE = "github.com/google/go-cmp"


def crate_routes(url):
    """Cargo's sparse protocol, for a crate that has no dependencies."""
    [source] = DEBIAN.glob(f"usr/share/cargo/registry/{CRATE}-*")
    manifest = tomllib.loads((source / "Cargo.toml").read_text())
    version = manifest["package"]["version"]
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(source, source.name)
    checksum = hashlib.sha256(packed.getvalue()).hexdigest()
    entry = {"name": CRATE, "vers": version, "deps": [], "features": manifest["features"], "cksum": checksum}
    return {
        "/index/config.json": Http(200, {"dl": f"{url}/crates"}),
        f"/index/{CRATE[:2]}/{CRATE[2:4]}/{CRATE}": Http(200, entry),
        f"/crates/{CRATE}/{version}/download": Http(200, packed.getvalue()),
    }


def module_routes():
    """The GOPROXY protocol."""
    source = DEBIAN / "usr/share/gocode/src" / MODULE
    [package] = DEBIAN.glob("golang-*-go-cmp-dev_*.deb")
    version = "v" + package.name.split("_")[1].partition("-")[0]
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path in sorted(source.rglob("*")):
            if path.is_file():
                archive.write(path, f"{MODULE}@{version}/{path.relative_to(source)}")
    files = {
        "list": version,
        f"{version}.info": json.dumps({"Version": version}),
        f"{version}.mod": (source / "go.mod").read_bytes(),
        f"{version}.zip": packed.getvalue(),
    }
    return {f"/go/{MODULE}/@v/{name}": Http(200, body) for name, body in files.items()}


class Registry(Site):
    def __init__(self):
        super().__init__()
        self.routes = crate_routes(self.url) | module_routes()

    @property
    def settings(self):
        """The files in a home folder that make this the mirror."""
        mirror = f'[source.mirror]\nregistry = "sparse+{self.url}/index/"\n'
        return {
            ".cargo/config.toml": f'[source.crates-io]\nreplace-with = "mirror"\n{mirror}',
            ".config/go/env": f"GOPROXY={self.url}/go\nGOSUMDB=off\nGOTOOLCHAIN=local\n",
        }
