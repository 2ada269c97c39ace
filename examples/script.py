"""A blocking script with a tool. Run: OPENAI_API_KEY=... python script.py"""

import shutil

import reasonix


def free_gigabytes(path: str) -> int:
    """Return the free space on the disk that holds a path."""
    try:
        return shutil.disk_usage(path).free // 10**9
    except FileNotFoundError:
        raise reasonix.ToolError(f"{path} does not exist") from None


agent = reasonix.Agent(reasonix.connect("openai/gpt-6-luna"), tools=[free_gigabytes])
result = agent.run("Is there room for a 40 GB backup in the current folder?", timeout=120)
print(result.text)
print(f"({result.usage.input_tokens} tokens in, {result.usage.output_tokens} out)")
