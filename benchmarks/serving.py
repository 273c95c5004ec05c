"""Requests a second with one client and with 32, on loopback, with the server's memory."""

import http.client
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import psutil

from benchmarks import jobs, markdown
from benchmarks.data.rows import records
from benchmarks.harness import MIB

CLIENTS, SECONDS = 32, 60


def client(port: int, texts: list[str], deadline: float) -> list[int]:
    connection, statuses = http.client.HTTPConnection("127.0.0.1", port), []
    for text in cycle(texts):
        if time.monotonic() >= deadline:
            break
        connection.request("POST", "/predict", json.dumps({"inputs": text}).encode())
        response = connection.getresponse()
        response.read()
        statuses.append(response.status)
    return statuses


def load(server: psutil.Process, port: int, texts: list[str], clients: int, seconds: float) -> dict:
    started, sizes = time.monotonic(), []
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, port, texts[n::clients], started + seconds) for n in range(clients)]
        for _ in range(6):
            time.sleep(seconds / 6)
            sizes.append(server.memory_info().rss // MIB)
    statuses = [status for one in running for status in one.result()]
    return {
        "answers_a_second": statuses.count(200) / (time.monotonic() - started),
        "errors": len(statuses) - statuses.count(200),
        "least_mib": min(sizes),
        "most_mib": max(sizes),
    }


def port_of(server: subprocess.Popen) -> int:
    said = []
    for line in server.stderr:
        if address := re.search(r"127\.0\.0\.1:(\d+)", line):
            return int(address[1])
        said.append(line)
    raise SystemExit(f"The server did not start.\n{''.join(said)}")


def classifier(folder: Path) -> dict:
    texts = [row["text"] for row in records(jobs.TEST_TWEETS)]
    command = [sys.executable, "-m", "snugfit", "serve", jobs.SST2_CLASSIFIER, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port, process = port_of(server), psutil.Process(server.pid)
            client(port, texts, time.monotonic() + 3)
            alone = load(process, port, texts, 1, SECONDS / 3)
            return {"one_client": alone, "many_clients": load(process, port, texts, CLIENTS, SECONDS)}
        finally:
            server.terminate()


def paragraph(figures: dict) -> str:
    one, many = figures["classifier"]["one_client"], figures["classifier"]["many_clients"]
    errors = f"{many['errors']} failed requests" if many["errors"] else "no failed request"
    return markdown.paragraph(
        f"One client gets {one['answers_a_second']:.1f} responses a second. Over a minute, {CLIENTS} concurrent "
        f"clients get {many['answers_a_second']:.1f} a second in total, "
        f"{many['answers_a_second'] / one['answers_a_second']:.1f} times as many, with {errors}. The server's memory "
        f"stays between {many['least_mib']} and {many['most_mib']} MiB."
    )


PARTS = {"classifier": classifier}
BLOCKS = {"paragraph": paragraph}
