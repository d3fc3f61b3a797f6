"""A web service with streaming. Requests that overlap are decoded in one batch.

pip install fastapi uvicorn
TERCET_BUNDLE=models/t5-small-onnx uvicorn examples.service:app
"""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

import runtime


class Query(BaseModel):
    text: str
    max_new_tokens: int = Field(default=256, ge=1, le=1024)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with runtime.load(os.environ["TERCET_BUNDLE"]) as app.state.model:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(runtime.InputError)
async def bad_input(_: Request, error: runtime.InputError) -> JSONResponse:
    return JSONResponse({"error": str(error)}, status_code=400)


@app.post("/generate")
async def generate(query: Query) -> dict[str, str]:
    return {
        "text": await app.state.model.agenerate(query.text, max_new_tokens=query.max_new_tokens)
    }


@app.post("/stream")
async def stream(query: Query) -> StreamingResponse:
    pieces = app.state.model.astream(query.text, max_new_tokens=query.max_new_tokens, num_beams=1)
    first = await anext(pieces, "")  # so that a bad input fails before the status is sent

    async def body() -> AsyncIterator[str]:
        async with aclosing(pieces):  # a client that leaves stops the work
            yield first
            async for piece in pieces:
                yield piece

    return StreamingResponse(body(), media_type="text/plain; charset=utf-8")
