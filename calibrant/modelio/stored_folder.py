"""What a stored graph says of the folder that it came from. The store keeps the files that it names."""

from pathlib import PurePosixPath

import onnx
import onnx_ir as ir

from calibrant.graph.origins import METADATA_PREFIX
from calibrant.graph.parts import is_joined, split
from calibrant.graph.signature import Signature
from calibrant.modelio.branches import branch_of
from calibrant.modelio.folder_files import MERGED
from calibrant.records import Record, Ref
from calibrant.store.objects import Store

FOLDER = f"{METADATA_PREFIX}folder"


class StoredFolder(Record):
    """Files go by their paths below the folder."""

    models: tuple[str, ...]
    branches: dict[str, Signature]
    """The files that are written from the merged decoder, each with its own inputs and outputs."""
    strangers: tuple[str, ...]
    """Those that are named like its branches, but compute something else."""
    weights_apart: tuple[str, ...]
    """Models whose weights lay in NAME_data, which a config may tell transformers.js to fetch."""
    companions: dict[str, Ref]

    @staticmethod
    def of(model: ir.Model) -> StoredFolder | None:
        text = model.metadata_props.get(FOLDER)
        return StoredFolder.model_validate_json(text) if text else None

    def graphs(self, model: ir.Model, *, with_branches: bool = False) -> dict[str, ir.Model]:
        """Each ONNX file's. A loader reads a merged decoder or the files of its branches, never both."""
        by_name = split(model) if is_joined(model) else {PurePosixPath(self.models[0]).name: model}
        signatures = self.branches if with_branches else {}
        branches = {file: branch_of(by_name[MERGED], signature) for file, signature in signatures.items()}
        return {file: by_name[PurePosixPath(file).name] for file in self.models} | branches


def stored_folder(store: Store, ref: Ref) -> StoredFolder | None:
    """None for a graph that came from a file."""
    notes = onnx.ModelProto.FromString(store.path(ref).read_bytes()).metadata_props
    return next((StoredFolder.model_validate_json(note.value) for note in notes if note.key == FOLDER), None)
