"""Makes the fine-tuning benchmark's chats: mostly short, with a long tail, as real ones are."""

import json
import math
import random
from pathlib import Path

N_CHATS = 96
SHORTEST, LONGEST, MEDIAN = 30, 400, 105
SYSTEM_TOKENS = 300
# Each of these is one token of SmolLM2's, after a space.
WORDS = "the a of to and in is that it for on with as at by from this be or an are was not but we".split()  # noqa: SIM905


def write_chats(path: Path, has_system_prompt: bool, n_chats: int = N_CHATS) -> None:
    """Lengths count the template's own tokens. Without a system prompt the template adds a short one."""
    from_seed = random.Random(1)
    system = " ".join(from_seed.choices(WORDS, k=SYSTEM_TOKENS))
    with path.open("w") as file:
        for _ in range(n_chats):
            length = min(LONGEST, max(SHORTEST, from_seed.lognormvariate(math.log(MEDIAN), 0.6)))
            n_words = max(2, round(length) - SHORTEST)
            n_asked = max(1, round(n_words * from_seed.uniform(0.15, 0.5)))
            turns = [("system", system)] if has_system_prompt else []
            for role, count in (("user", n_asked), ("assistant", n_words - n_asked)):
                turns.append((role, " ".join(from_seed.choices(WORDS, k=count))))
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file
            )
