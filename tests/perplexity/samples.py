import hashlib
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.models.published import publish

PROSE = (
    "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote the weather in his log.\n"
    "Ships passed far out, and none of them knew his name. In winter the supply boat came once a month, with oil,\n"
    "flour and letters; in summer his niece stayed for six weeks and counted the gulls.\n\n"
    "One night the lamp went out. He carried a lantern to the gallery and swung it until dawn, and at the café in\n"
    "the harbour they still argue about whether anybody saw it.\n"
)
CODE = "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n    return total\n"


def byte_tokenizer(*, reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def write_model(folder, config, layout="bf16"):
    """A random model with a token for each byte. Returns its values."""
    folder.mkdir(exist_ok=True)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return publish(folder, config, layout)


def write_corpus(folder):
    """Returns the manifest's path and its content."""
    texts = {"keeper": ("prose", PROSE[:210]), "mean": ("code", CODE), "lamp": ("prose", PROSE[210:])}
    (folder / "texts").mkdir()
    streams = []
    for name, (domain, text) in texts.items():
        path, content = f"texts/{name}.txt", text.encode()
        (folder / path).write_bytes(content)
        identity = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        streams.append({"id": name, "domain": domain, "path": path, **identity})
    manifest = {"corpus_id": "sample", "streams": streams, "modes": {"quick": ["mean"], "full": list(texts)}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder / "manifest.json", manifest
