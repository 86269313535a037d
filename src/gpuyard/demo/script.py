"""The lines that both tellings of the story share."""

GANGS = "A gang starts whole, or not at all"
NOTEBOOK = "A notebook takes one GPU."
GANG_WAITS = "Then comes train: a gang of 4 pods with 8 GPUs each. Three would fit. None starts."
SWEEP = "It holds nothing while it waits, so a sweep can use the room."

TEAMS = "Three teams share one pool"
GUARANTEES = {"speech": 8, "vision": 8, "nlp": 8}
BORROWING = (
    "speech, vision and nlp are each guaranteed 8 GPUs. speech runs protected training. "
    "nlp is away, so vision's sweep borrows all that is idle."
)
OWNER_RETURNS = "nlp returns with a fine-tune, and has its 8 GPUs back at once."
INFERENCE = "Inference arrives. It is above any guarantee, but the sweep checkpoints, so it yields."
PROTECTED = "Through all of this, pretrain was never touched."
