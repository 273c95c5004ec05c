"""Each public data set: who made it, where they publish it, and how its files are built from theirs."""

import csv
import io
import json
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Fetch = Callable[[str], bytes]

_GITHUB = "https://raw.githubusercontent.com"
TWEETEVAL = f"{_GITHUB}/cardiffnlp/tweeteval/4fbd22cd78421f05b1ecdb4fc5725bc7a7bd8f66/datasets/emotion"
BANKING77 = f"{_GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data"
STSB = f"{_GITHUB}/PhilipMay/stsb-multi-mt/30de0dec4ee199b7f42351d3f1a0b19592955385/data"
GOEMOTIONS = f"{_GITHUB}/google-research/google-research/master/goemotions/data"
WNUT17 = f"{_GITHUB}/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603"
SQUAD = f"{_GITHUB}/rajpurkar/SQuAD-explorer/eee5fdbf62f8613a7812b03419e6b29617b74fd1/dataset"
DIALOGSUM = f"{_GITHUB}/cylnlp/dialogsum/848cc8c05e0a04def79326539de827f1b28786a0/DialogSum_Data"
GSM8K = f"{_GITHUB}/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
SCIFACT = "https://public.ukp.informatik.tu-darmstadt.de/thakur/BEIR/datasets/scifact.zip"
PANDALM = f"{_GITHUB}/WeOpenML/PandaLM/3871806e72b4832f815ecafd24d3503c73403f48/data"
POLITENESS = f"{_GITHUB}/rasbt/LLMs-from-scratch/main/ch07/04_preference-tuning-with-dpo"
MRPC = "https://download.microsoft.com/download/D/4/6/D46FF87A-F6B9-4252-AA8B-3604ED519838/MSRParaphraseCorpus.msi"
MRPC_DEV_IDS = "https://dl.fbaipublicfiles.com/glue/data/mrpc_dev_ids.tsv"
# The name that msr_paraphrase_train.txt has inside Microsoft's installer.
_MRPC_TRAIN = "_2DEC3DBE877E4DB192D17C0256E90F1D"
_SQUAD2_ARTICLES = ("Normans", "Computational_complexity_theory", "Huguenot", "Steam_engine")


@dataclass(frozen=True)
class Source:
    """`build` returns the content of each file, by name."""

    build: Callable[[Fetch], dict[str, bytes]]
    credit: str
    licence: str
    note: str = ""


def _copies(fetch: Fetch, address: str, *names: str) -> dict[str, bytes]:
    return {name: fetch(f"{address}/{name}") for name in names}


def _first_lines(content: bytes, count: int) -> bytes:
    return b"".join(io.BytesIO(content).readlines()[:count])


def tweeteval(fetch: Fetch) -> dict[str, bytes]:
    def lines(name: str) -> list[str]:
        return fetch(f"{TWEETEVAL}/{name}.txt").decode().removesuffix("\n").split("\n")

    label_names = dict(line.split("\t") for line in lines("mapping"))
    files = {}
    for name, split in (("train.csv", "train"), ("validation.csv", "val"), ("test.csv", "test")):
        labels = [label_names[number] for number in lines(f"{split}_labels")]
        table = io.StringIO()
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["text", "label"])
        writer.writerows(zip(lines(f"{split}_text"), labels, strict=True))
        files[name] = table.getvalue().encode()
    return files


def banking77(fetch: Fetch) -> dict[str, bytes]:
    return _copies(fetch, BANKING77, "train.csv", "test.csv")


def mrpc(fetch: Fetch) -> dict[str, bytes]:
    """Microsoft's untokenised training file, split as in GLUE."""
    if not shutil.which("cabextract"):
        raise OSError("Microsoft publishes it as an installer. Install the program cabextract, which opens that")
    with tempfile.TemporaryDirectory() as folder:
        installer = Path(folder, "corpus.msi")
        installer.write_bytes(fetch(MRPC))
        subprocess.run(["cabextract", "--quiet", "--directory", folder, installer], check=True)
        header, *rows = Path(folder, _MRPC_TRAIN).read_bytes().splitlines()
    dev_ids = {tuple(line.split()) for line in fetch(MRPC_DEV_IDS).splitlines()}
    splits = {"train.tsv": [header], "dev.tsv": [header]}
    for row in rows:
        ids = tuple(row.split(b"\t")[1:3])
        splits["dev.tsv" if ids in dev_ids else "train.tsv"].append(row)
    return {name: b"\n".join(lines) + b"\n" for name, lines in splits.items()}


def stsb(fetch: Fetch) -> dict[str, bytes]:
    return _copies(fetch, STSB, "stsb-en-train.csv", "stsb-en-dev.csv", "stsb-en-test.csv")


def goemotions(fetch: Fetch) -> dict[str, bytes]:
    files = _copies(fetch, GOEMOTIONS, "dev.tsv", "test.tsv")
    files["train.tsv"] = _first_lines(fetch(f"{GOEMOTIONS}/train.tsv"), 10_000)
    files["labels.txt"] = fetch(f"{GOEMOTIONS}/emotions.txt")
    return files


def wnut17(fetch: Fetch) -> dict[str, bytes]:
    return _copies(fetch, WNUT17, "wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated")


def squad(fetch: Fetch) -> dict[str, bytes]:
    files = _copies(fetch, SQUAD, "dev-v1.1.json")
    train = json.loads(fetch(f"{SQUAD}/train-v1.1.json"))
    train["data"] = train["data"][:44]
    files["train-v1.1-first44.json"] = json.dumps(train).encode()
    dev = json.loads(fetch(f"{SQUAD}/dev-v2.0.json"))
    articles = {article["title"]: article for article in dev["data"]}
    dev["data"] = [articles[title] for title in _SQUAD2_ARTICLES]
    files["dev-v2.0-slice.json"] = json.dumps(dev).encode()
    return files


def dialogsum(fetch: Fetch) -> dict[str, bytes]:
    files = _copies(fetch, DIALOGSUM, "dialogsum.dev.jsonl", "dialogsum.test.jsonl")
    files["dialogsum.train.jsonl"] = _first_lines(fetch(f"{DIALOGSUM}/dialogsum.train.jsonl"), 3000)
    return files


def gsm8k(fetch: Fetch) -> dict[str, bytes]:
    train = _first_lines(fetch(f"{GSM8K}/train.jsonl"), 2000)
    return {"gsm8k-train.jsonl": train, "gsm8k-test.jsonl": fetch(f"{GSM8K}/test.jsonl")}


def scifact(fetch: Fetch) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(fetch(SCIFACT))) as archive:
        names = ("corpus.jsonl", "queries.jsonl", "qrels/train.tsv", "qrels/test.tsv")
        return {name: archive.read(f"scifact/{name}") for name in names}


def pandalm(fetch: Fetch) -> dict[str, bytes]:
    """By the majority of three votes, without ties. Every fifth instruction is for testing."""
    files, instructions = {"train.jsonl": "", "test.jsonl": ""}, {}
    for row in json.loads(fetch(f"{PANDALM}/testset-v1.json")):
        votes, answers = [row[f"annotator{n}"] for n in (1, 2, 3)], [row["response1"], row["response2"]]
        winner = max(votes, key=votes.count)
        if winner and votes.count(winner) > 1 and all(isinstance(answer, str) for answer in answers):
            place = instructions.setdefault(row["instruction"], len(instructions))
            prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
            pair = {"prompt": prompt, "chosen": answers[winner - 1], "rejected": answers[2 - winner]}
            files["test.jsonl" if place % 5 == 4 else "train.jsonl"] += json.dumps(pair, ensure_ascii=False) + "\n"
    return {name: text.encode() for name, text in files.items()}


SOURCES = {
    "tweeteval-emotion": Source(
        tweeteval,
        "TweetEval emotion: Barbieri, Camacho-Collados, Espinosa-Anke and Neves (2020), with crowd labels from "
        "SemEval-2018 Task 1 (Mohammad et al.)",
        "the terms of that task and of Twitter",
    ),
    "banking77": Source(
        banking77, "Banking77: Casanueva, Temčinas, Gerz, Henderson and Vulić (2020), of PolyAI", "CC BY 4.0"
    ),
    "mrpc": Source(
        mrpc,
        "MRPC: Dolan and Brockett (2005), labelled by human judges; GLUE's split is by Wang et al. (2018)",
        "Microsoft Research's own terms",
    ),
    "stsb": Source(
        stsb,
        "STS-B: Cer, Diab, Agirre, Lopez-Gazpio and Specia (2017), with averaged crowd ratings; packaged by Philip May",
        "CC BY-SA 4.0 for the scores; the texts keep their sources' terms",
    ),
    "goemotions": Source(
        goemotions,
        "GoEmotions: Demszky, Movshovitz-Attias, Ko, Cowen, Nemade and Ravi (2020), with the labels that at least two "
        "raters gave",
        "Apache-2.0",
        "The training file has the first 10,000 rows.",
    ),
    "wnut17": Source(
        wnut17,
        "WNUT17: Derczynski, Nichols, van Erp and Limsopatham (2017), with crowd labels that researchers settled",
        "CC BY 4.0",
    ),
    "squad": Source(
        squad,
        "SQuAD: Rajpurkar, Zhang, Lopyrev and Liang (2016) and Rajpurkar, Jia and Liang (2018), written by crowd "
        "workers on Wikipedia text",
        "CC BY-SA 4.0",
        "The training file has the first 44 articles. The slice of 2.0 has 4 articles; its checksum is that of a "
        "course edition with other IDs, so the makers' file differs.",
    ),
    "dialogsum": Source(
        dialogsum,
        "DialogSum: Chen, Liu, Chen and Zhang (2021), with summaries that annotators wrote",
        "CC BY-NC-SA 4.0, which is non-commercial",
        "The training file has the first 3,000 rows.",
    ),
    "scifact": Source(
        scifact,
        "SciFact: Wadden, Lin, Lo, Wang, van Zuylen, Cohan and Hajishirzi (2020), with claims that experts wrote; in "
        "the BEIR layout of Thakur et al. (2021)",
        "CC BY 4.0 for the claims and labels, and ODC-By 1.0 for the abstracts",
        "The checksums are those of third-party copies, which were not compared with BEIR's archive.",
    ),
    "pandalm": Source(
        pandalm,
        "PandaLM's test set: Wang et al. (2023), with the votes of three human judges on five models' answers",
        "Apache-2.0",
    ),
    "politeness-pairs": Source(
        lambda fetch: _copies(fetch, POLITENESS, "instruction-data-with-preference.json"),
        "Sebastian Raschka (2024). Model-labelled: Llama 3.1 70B rewrote each answer to be more or less polite",
        "Apache-2.0",
    ),
    "chat": Source(
        gsm8k,
        "GSM8K: Cobbe et al. (2021), of OpenAI, written by hired writers",
        "MIT",
        "The training file has the first 2,000 rows.",
    ),
}
