"""Many streams at once, each starting at another place in the long capture."""

import asyncio

import aiohttp

from tests.support.wire import CHAT


def concurrent_streams(url, count, request, headers=None):
    """Each request with the text of its reply."""

    async def one(session, asked):
        async with session.post(url + CHAT, json=asked) as response:
            return asked, await response.text()

    async def everyone():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
            asked = (request | {"stream": True, "seed": number % 256} for number in range(count))
            return await asyncio.gather(*(one(session, each) for each in asked))

    return asyncio.run(everyone())
