"""A Go module proxy at go.test. It holds `lab.test/app`, which requires `lab.test/Library`."""

import io
import json
import zipfile

from tests.lab import addresses
from tests.lab.origin import Origin

VERSION = "v1.0.0"
LIBRARY_SOURCE = 'package library\n\nconst Greeting = "from the lab"\n'


class GoProxy(Origin):
    def __init__(self, world, ca):
        self._pages = {}
        self._publish("lab.test/Library", LIBRARY_SOURCE)
        self._publish("lab.test/app", "package app\n", f"require lab.test/Library {VERSION}\n")
        super().__init__(world, ca, addresses.GO_PROXY)

    async def respond(self, request, reply):
        page = self._pages.get(request.path)
        await reply.whole(page or b"", 200 if page else 404)

    def _publish(self, module, source, requirements=""):
        manifest = f"module {module}\n{requirements}"
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            archive.writestr(f"{module}@{VERSION}/go.mod", manifest)
            archive.writestr(f"{module}@{VERSION}/source.go", source)
        directory = "/" + "".join(f"!{char.lower()}" if char.isupper() else char for char in module) + "/@v"
        self._pages[f"{directory}/list"] = f"{VERSION}\n".encode()
        self._pages[f"{directory}/{VERSION}.info"] = json.dumps({"Version": VERSION}).encode()
        self._pages[f"{directory}/{VERSION}.mod"] = manifest.encode()
        self._pages[f"{directory}/{VERSION}.zip"] = packed.getvalue()
