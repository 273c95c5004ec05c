import pytest

from tests.serving.test_serving import ask, openai

TEXTS = ["w1 red", "w2 w3 w4 blue", "green"]


def test_openais_client_gets_the_embeddings(served, runs):
    client, run = openai.OpenAI(base_url=f"{served('embedding')}/v1", api_key="unused"), runs["embedding"]
    for options in ({}, {"encoding_format": "float", "dimensions": 8}):
        found = client.embeddings.create(model="embedding", input=TEXTS, **options)
        for one, expected in zip(found.data, run.embed(TEXTS, dimensions=options.get("dimensions")), strict=True):
            assert one.embedding == pytest.approx(expected, abs=1e-6)
    assert found.usage.prompt_tokens == 7 + 2 * 3


@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_rerank_gives_what_rank_does(served, runs, task):
    url, expected = served(task), runs[task].rank("w1 blue", TEXTS, top_k=2)
    for path, documents in (("/rerank", TEXTS), ("/v1/rerank", [{"text": text} for text in TEXTS])):
        body = {"query": "w1 blue", "documents": documents, "top_n": 2, "return_documents": True}
        found = ask(url, body, path)[1]["results"]
        assert [(one["index"], one["document"]["text"]) for one in found] == [(e["index"], e["text"]) for e in expected]
        assert [one["relevance_score"] for one in found] == pytest.approx([one["score"] for one in expected], abs=1e-6)


def test_the_predict_route_gives_a_vector_or_a_score(served, runs):
    assert ask(served("embedding"), {"inputs": "w1"})[1] == pytest.approx(runs["embedding"].embed("w1"), abs=1e-6)
    found = ask(served("reranking"), {"inputs": {"query": "w1", "document": "w2"}})[1]
    assert found == pytest.approx(runs["reranking"].predict([("w1", "w2")])[0])


def test_bad_requests_are_refused(served):
    url = served("embedding")
    for body, status in (({"input": []}, 422), ({"input": [[1, 2]]}, 422), ({"input": ["w1"] * 257}, 413)):
        assert ask(url, body, "/v1/embeddings")[0] == status
    assert "32 dimensions" in ask(url, {"input": "w1", "dimensions": 33}, "/v1/embeddings")[1]["error"]["message"]
    assert "no embeddings" in ask(served("classification"), {"input": "w1"}, "/v1/embeddings")[1]["error"]["message"]
    assert ask(served("embedding", "key"), {"query": "w1", "documents": TEXTS}, "/rerank")[0] == 401
