"""An agent's turns, kept token for token (J1 to J7).

A turn finds the one before it in `history`, and gets a prompt that continues its ids in `prompting`. `recording` takes
it through the pipeline and into the `store`. A trainer gets `samples` of them, which `verifying` scores again.
"""
