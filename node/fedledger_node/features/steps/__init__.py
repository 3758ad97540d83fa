"""The steps that a task or a masking recipe may list. Each computes columns from other columns."""

from typing import Annotated

from pydantic import Field

from fedledger_node.features.steps import anonymize, derive, encrypt, history

AnyStep = Annotated[
    derive.AgeStep
    | anonymize.BucketStep
    | anonymize.DateStep
    | derive.DistanceStep
    | encrypt.EncryptStep
    | history.HistoryStep
    | anonymize.IpPrefixStep
    | derive.MatchStep
    | anonymize.NoiseStep
    | derive.PcaStep
    | anonymize.PositionStep
    | anonymize.RemoveStep
    | derive.TimePartStep
    | encrypt.TokenStep,
    Field(discriminator="step"),
]
