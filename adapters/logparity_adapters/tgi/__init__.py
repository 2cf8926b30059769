"""Text Generation Inference. `/generate` gives ids, but takes only text and reports values after sampling.

`backend` probes its launch flags. `driver` checks that each text gives the ids meant, sends the fields from
`parameters`, and scores with neutral settings. `lora` finds the adapters that it does not list.
"""
