"""Writes artifacts of versions 2 and 3 from the format's description. It shares nothing with the reader."""

import json
import math
import os
from itertools import pairwise

import numpy as np

from . import encoders
from .encoders import encode, layout_of, plane_sizes, up

ARTIFACT_ID = bytes(range(100, 116))
_VERSION_2 = {
    "bf16": "BF16",
    "fp32": "FP32",
    "int32": "I32",
    encoders.Q4: "Q4G64_F16S",
    encoders.Q5: "Q5G64_F16S",
    encoders.Q6: "Q6G64_F16S",
    encoders.Q8: "W8G32_F16S",
    encoders.NVFP4: "NVFP4",
    encoders.ROW_FP8: "FP8_E4M3FN_ROW_BF16S",
    "contiguous_le_v1": "contiguous-le-v1",
    "row_split_k128_v1": "row-split-k128-v1",
    "block_scale_k16_m128x4_v1": "blockscale-k16-m128x4-v1",
    "row_scale_v1": "row-scale-v1",
    "raw_bytes_v1": "raw-bytes-v1",
}


def directory_of(inventory, resources, name="tiny-artifact"):
    """For one file. `resources` has the bytes of each, by file name."""
    objects, bindings, end = [], {}, 0
    for role, content in resources.items():
        size = {"offset": end, "bytes": len(content)}
        objects.append({"id": f"frontend/{role}", "kind": "resource", "encoding": "raw_bytes_v1", **size})
        end += len(content)
    for tensor in inventory.tensors:
        alignment = 4096 if tensor.format == encoders.NF4 else 256
        offset, size, begin = up(end, alignment), sum(plane_sizes(tensor.format, tensor.shape)), 0
        form = {"shape": list(tensor.shape), "format": tensor.format, "layout": layout_of(tensor.format, tensor.shape)}
        objects.append({"id": tensor.id, "kind": "tensor", **form, "offset": offset, "bytes": size})
        end = offset + size
        for parameter in tensor.parameters:
            part = {"object": tensor.id, "range": [begin, begin := begin + math.prod(parameter.shape)]}
            if len(tensor.parameters) > 1 or tensor.format == encoders.NF4:
                bindings.setdefault(parameter.name, {"parts": []})["parts"].append(part)
            else:
                bindings[parameter.name] = {"object": tensor.id}
    bindings |= {alias: bindings[original] for alias, original in inventory.aliases.items()}

    components = {key: {"config": config, "target": "text"} for key, config in inventory.configs.items()}
    text = {"config": inventory.configs["text"], "resources": {role: f"frontend/{role}" for role in resources}}
    if inventory.proposal_rows:
        indexed = "proposal/token_ids" in bindings
        text["proposal"] = {"domain": "indexed", "rows": inventory.proposal_rows} if indexed else {"domain": "full"}
    return {
        "components": components | {"text": text},
        "objects": objects,
        "bindings": bindings,
        "uses": [],
        "files": [{"path": None, "payload_bytes": end}],
        "metadata": {"name": name},
    }


def encode_model(inventory, resources, sources):
    """The directory, the payload, and what has become of each of `sources`, the checkpoint's tensors."""
    directory, values = directory_of(inventory, resources), {}
    contents = list(resources.values())
    for tensor in inventory.tensors:
        pieces = [each.take(sources[each.source]) for each in tensor.parameters]
        stacked = np.concatenate(pieces) if pieces else np.array(3.0)
        content, decoded = encode(tensor.format, stacked.reshape(tensor.shape))
        decoded = decoded.reshape(stacked.shape)
        contents.append(content)
        for each in tensor.parameters:
            whole = values.setdefault(each.source, np.zeros(each.source_shape, decoded.dtype))
            places = each.take(np.arange(whole.size, dtype=np.int32).reshape(whole.shape))
            whole.reshape(-1)[places], decoded = decoded[: each.shape[0]], decoded[each.shape[0] :]
    payload = bytearray(directory["files"][0]["payload_bytes"])
    for entry, content in zip(directory["objects"], contents, strict=True):
        payload[entry["offset"] : entry["offset"] + entry["bytes"]] = content
    return directory, payload, values


def split(directory, name, cuts):
    """With a new file at each of these offsets."""
    sizes = [end - start for start, end in pairwise([0, *cuts, directory["files"][0]["payload_bytes"]])]
    paths = [None, *(f"{name}.part-{index:04}" for index in range(1, len(sizes)))]
    return directory | {"files": [{"path": path, "payload_bytes": n} for path, n in zip(paths, sizes, strict=True)]}


def entry_header(directory):
    text = json.dumps(directory).encode() + b"   "
    return b"NINFER\0\3" + len(text).to_bytes(8, "little") + ARTIFACT_ID + text


def write(path, directory, payload=b""):
    """What the payload lacks is a hole in the files."""
    start = 0
    for index, file in enumerate(directory["files"]):
        header = b"NINPRT\0\3" + index.to_bytes(8, "little") + ARTIFACT_ID if index else entry_header(directory)
        size = file["payload_bytes"]
        write_file(path.with_name(file["path"]) if index else path, header, payload[start : start + size], size)
        start += size
    return path


def write_version_2(path, directory, payload, model_id):
    def respelled(entry):
        words = {key: _VERSION_2[entry[key]] for key in ("format", "layout", "encoding") if key in entry}
        return {"name": entry["id"]} | {key: value for key, value in entry.items() if key != "id"} | words

    identity = {"model_id": model_id, "weights_id": "groupwise-int"}
    text = json.dumps({"identity": identity, "objects": list(map(respelled, directory["objects"]))}).encode()
    header = b"NINFER\0\2" + len(text).to_bytes(8, "little") + text
    write_file(path, header, payload, directory["files"][0]["payload_bytes"])
    return path


def write_file(path, header, payload, payload_bytes):
    start = up(len(header), 4096)
    path.unlink(missing_ok=True)  # some file systems flush a file that is overwritten
    path.write_bytes(header.ljust(start, b"\0") + payload)
    os.truncate(path, start + payload_bytes)


def write_hollow(path, directory, version_2_id=None, payload=b""):
    """All zeros and taking no room on the disk, apart from what zeros are not valid for."""
    write_version_2(path, directory, b"", version_2_id) if version_2_id else write(path, directory, payload)
    sizes = [file["payload_bytes"] for file in directory["files"]]
    for entry in directory["objects"]:
        if entry.get("format") in (encoders.NVFP4, encoders.NF4):
            content = np.ones(math.prod(entry["shape"][:-2]), np.float32).tobytes()
        elif entry.get("format") == "int32":
            content = np.arange(entry["shape"][0], dtype=np.int32).tobytes()
        else:
            continue
        index = next(
            index for index in range(len(sizes)) if sum(sizes[: index + 1]) >= entry["offset"] + entry["bytes"]
        )
        with path.with_name(directory["files"][index]["path"] or path.name).open("r+b") as file:
            file.seek(entry["offset"] + entry["bytes"] - len(content) - sum(sizes[: index + 1]), os.SEEK_END)
            file.write(content)
    return path
