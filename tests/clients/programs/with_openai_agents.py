"""An agent of the OpenAI Agents SDK. Its arguments are a base URL, a model and a way to run."""

import asyncio
import json
import sys

import agents
import openai

url, name, way = sys.argv[1:]
asked = []


@agents.function_tool(strict_mode=way == "strict")
def get_weather(city: str) -> str:
    """Weather now"""
    asked.append(city)
    return "sunny"


async def main():
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=url, api_key="none")
    model = (agents.OpenAIChatCompletionsModel if way == "chat" else agents.OpenAIResponsesModel)(name, client)
    settings = agents.ModelSettings(temperature=0, max_tokens=100)
    agent = agents.Agent(name="forecaster", model=model, tools=[get_weather], model_settings=settings)
    if way == "streamed":
        result = agents.Runner.run_streamed(agent, "What is the weather in Paris?")
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "What is the weather in Paris?")
    written = [response.usage.output_tokens for response in result.raw_responses]
    print(json.dumps({"asked": asked, "answer": result.final_output, "written": written}))


asyncio.run(main())
