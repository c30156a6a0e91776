"""Serves a classifier or embedder of text over HTTP.

    MODEL=slimmed gunicorn --chdir examples --workers 2 --threads 2 --preload server:app
    curl localhost:8000 -d '["A fine film."]'

Each worker gets THREADS cores, which is 1 unless you set it.
"""

import json
import os

import lissom

MAX_BYTES = 1_000_000

model = lissom.load(os.environ["MODEL"], threads=int(os.environ.get("THREADS", 1)))


def answer(request):
    if not 0 < (size := int(request.get("CONTENT_LENGTH") or 0)) <= MAX_BYTES:
        raise ValueError(f"send from 1 to {MAX_BYTES:,} bytes")
    texts = json.loads(request["wsgi.input"].read(size))
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise ValueError("send a JSON list of strings")
    return {"labels": model.labels, "outputs": model.predict(texts).tolist()}


def app(request, start_response):
    try:
        status, content = "200 OK", answer(request)
    except (ValueError, lissom.DataError) as error:
        status, content = "400 Bad Request", {"error": str(error)}
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(content).encode()]
