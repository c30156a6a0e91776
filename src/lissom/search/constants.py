"""The tuned constants of the search. Each says why it has its value, and what was measured, if anything was.

A run's trace shows what each decision predicted and what followed; docs/architecture.md says how to read it.
"""

from typing import NamedTuple


class RoundConfig(NamedTuple):
    epochs: float  # of distillation; with none, only the token counts may change
    safer: bool = False  # whether it makes a milder model, for the final check to stop at if the best fails


# Inputs

# With fewer distinct inputs the search and the final check would get under ten each, so nothing is cut.
MIN_INPUTS = 40
# The share of the run that reading and scoring the inputs may take, with certifying on some of them. Training
# gains little from more inputs than this leaves it time for.
DATA_SHARE = 0.35
# The share of the time left that altered copies of the check may take, with certifying on both.
ALTERED_SHARE = 0.55
# Pairs may take this many times that share. It takes 255 queries to certify a point at all.
MORE_FOR_PAIRS = 1.5
# At 3% of changed answers, this many inputs have a standard error of 0.4 points. More are better spent on
# training, unless the budget is tight.
HELD_OUT = 2000
# The final check's share of the inputs: the least; the most while more only tighten the bound; and the most
# when with fewer hardly any model could be certified.
CHECK_SHARES = (0.25, 0.4, 0.7)
# A classifier that is right, or sure, on this percent of the data has probably been trained on it.
MEMORISED = 98
# The strengths of alteration, of which the mildest that changes this percent of the answers is used.
# On SST-2 a pruned DistilBERT changes 0.7% of its training sentences' answers, and 4.1% at such a strength.
ALTERATIONS, ALTERED_ERRORS = (0.1, 0.15, 0.2, 0.3, 0.45, 0.6), 10.0

# Margins

# The search aims this many standard errors of the final check inside the budget.
CAUTION = 0.5
# By labels, the points that may be lost by the measure without them, for each point that is allowed.
FLOOR = 5
# The share of a cascade's changed answers that is a net loss. Behind MobileNetV3 it is about 0 on dogs, and
# 0.7 on flowers.
NET_LOSS = 0.5
# The quartiles of one model's time in one run lie about 5% either side of the median.
SPEED_MARGIN = 1.06
# Gates are set on some inputs and checked on others. On DeiT-S, one photo takes from 40% to 56% for a mean of
# 50%.
COMPUTE_SLACK = 0.03
# The constraint ratio of a safer model, for a budget on quality and for a speed-up.
SAFER_RATIO, SAFER_SPEED_RATIO = 0.65, 0.85
# A model that gives up a class counts as using at least this much of the budget, which makes the next cut
# milder.
LOST_CLASS_USE = 1.3
# A class with fewer inputs than the first is checked on this many random views; three would not show a
# quarter of it being lost. Only the rarest few are, since each costs a pass over its views for every
# candidate.
RARE_INPUTS, RARE_VIEWS, MOST_RARE_CLASSES = 20, 48, 8

# Time, in units of the time to export the original and select its runtime, which later steps take in
# proportion

# For certification, the final check and the report; and a share of the whole run, for the ablation.
FINAL_UNITS, FINAL_SHARE = 2.5, 0.06
# And what those run on each check: in passes of the original, for plain int8 and the safer cuts; and in
# passes of the result.
CERTIFYING_PASSES, FINAL_PASSES = 1, 1.5
# Shares of the run: to time the result beside the original; and for a pass over the inputs on which an
# adaptive one is timed.
TIMING_SHARE, SWEEP_SHARE = 0.015, 0.03
# To compile the result and the original on a GPU. Each stage of DeiT-S takes 7 to 12 seconds.
COMPILING_SECONDS = 40
# With less, not one cut could be made and measured; and not one student.
LEAST_CUTTING_UNITS, STUDENT_UNITS = 3, 0.5
# To train one first stage, and to choose among several. ViT-B on dogs has time for one, and went from 1.55x
# the fastest peer without it to 2.10x.
ONE_FIRST_STAGE_UNITS, SEVERAL_FIRST_STAGES_UNITS = 11, 30
# Shares of the search's time, beside 1 for the last stage.
FIRST_STAGE_TIME, GATES_TIME = 0.7, 1.2
# With time for this many more candidates, the search tries rival levers and takes all of its rounds.
AMPLE_CANDIDATES = 12

# Quantization

# Int8 takes time to make for every candidate, so it must be at least this much faster.
INT8_GAIN = 0.9
# A graph's int8 may use this much of the budget, or with no budget on quality change this share of the
# agreement, before layers are left in float. The rest is for the other levers.
INT8_BUDGET, INT8_AGREEMENT = 0.5, 98
# The shares of the summed divergence of all layers that are left in int8, tried in turn.
INT8_DIVERGENCE_SHARES = (0.3, 0.05, 0.005)

# Students

# Their share of the search's time, beside 1 for pruning; and of that, the static student's.
STUDENTS_TIME, STATIC_TIME = 1.1, 0.25
# Of the time that is left once a text student is chosen, the share that comes before it is pruned.
WHOLE_STUDENT_TIME = 0.65
# A student that would answer alone is trained on only if it uses at most this many times the budget.
STUDENT_REACH = 3
# A student is pruned or quantised if it takes this share of a cascade's time.
STUDENT_PACE = 0.4
# An original with fewer parameters than this, beside its word table, is as cheap as a student would be.
LEAST_TAUGHT = 2e6
# A listed student is downloaded only for an original with this many times its parameters.
STUDENT_RATIO = 1.8
# Random views for each training input. The teacher's answers to them are most of the cost.
STATIC_EPOCHS, STUDENT_EPOCHS = 5, 4
# A photo student is not distilled on fewer batches of views. On flowers, 35 gained nothing on a fitted head.
LEAST_PHOTO_VIEWS = 60
# A student's training step, over that of a cut of the original that is as fast. Its layers are narrower.
STUDENT_STEP_COST = 1.4

# Pruning

# A training step, over a pass in PyTorch. That is 10 passes on the best runtime with bf16 and VNNI, and 3
# with only AVX2.
STEP_COST = 2.6
# On a thousand photos, longer distillation gained nothing.
TRIAL_EPOCHS = 1.0
# Fewer have no warm-up. One step doubled the divergence of a cut DINOv2.
LEAST_STEPS = 13
ROUNDS: tuple[RoundConfig, ...] = (
    RoundConfig(1.5),
    RoundConfig(2),
    RoundConfig(1.25, True),
    RoundConfig(3),
    RoundConfig(0),
    RoundConfig(0),
)
FEW_ROUNDS = (RoundConfig(3), RoundConfig(0.75, True), RoundConfig(0), RoundConfig(0))
# Until it is measured, distillation is expected to leave this share of a cut's divergence.
LASTING = 0.65
# Near a budget, a hundredth off the time costs about this many hundredths more divergence.
ELASTICITY = 2.5
# Distillation changes which lever is best, so each is tried with its divergence discounted this far.
RIVAL_DISCOUNT = 0.3
# Divergences compound: together they are worse than their sum, if better than errors that all point one way.
COMPOUNDING = 0.75
# One round makes a model at most this many times as fast. A reranker whose first cut lost nothing went on to
# 1% of its heads.
LONGEST_STEP = 2
# Half of the tries at the budget's edge end just outside it, which a last try cannot afford.
AIM, LAST_AIM = 0.98, 0.9
# Between a student and the original, a cut need not keep the budget alone. On flowers, the one that served
# best used one and a half.
MIDDLE_AIM = 2
# A round that leaves more of its predicted divergence than this has stopped learning, and later ones are
# short.
STILL_LEARNING = 0.87
# Shares of each side of a photo that a smaller input may cover. Distillation can mend a blur but cannot bring
# back a border, so a crop's divergence counts for more.
VIEWS, CROP_WEIGHT = (1, 0.85, 0.7), 1.25

# Resizing a model that has no anatomy

# Shares of each side, in the order in which they are tried: the first halves the work.
RESIZES = (0.71, 0.57, 0.86, 0.43)

# Cascades

# A first stage's time, as a share of the best single model's. With little training it must be milder. On
# dogs, eight shapes, three times the training and a higher rate found nothing better.
FIRST_STAGE_SHARES, MILD_FIRST_STAGE_SHARE = (0.32, 0.45), 0.5
FIRST_STAGE_TRIAL_EPOCHS, FIRST_STAGE_EPOCHS = 1.5, 6
# Behind a student the original is cut only if a stage that took this share of its time, and changed no more
# answers, would make the cascade this many times as fast. On resamples of dogs a forecast of 1.1 to 1.4
# bought nothing; on flowers, 1.6 to 2 bought 1.5.
USUAL_CUT, CUT_GAIN = 0.45, 1.5
# Each stage but the original must be this many times as fast as the next, and save this share of the time.
STAGE_RATIO, STAGE_GAIN = 1.3, 0.04
MOST_STAGES = 4
# Each test is a chance for the sequence to end early, so lower thresholds must be this many times as fast.
THRESHOLD_GAIN = 1.08
# Plain int8 is tested before any cut if it should change under this share of the answers that may change.
PLAINLY_SAFE = 0.3
# The share of a rare class's random views whose answer a cascade may change.
RARE_CHANGES = 0.06

# Gates

# Gates learn with everything computed. Then they are fixed, and the weights are distilled at the true cost.
GATE_EPOCHS, GATED_EPOCHS = 3, 6
# The share of the multiply-adds to start from. DeiT-S loses a point at one half.
FIRST_COMPUTE = 0.6

# Language models

# Shares of the run that one pass of the original may take over the training, search, check and calibration
# texts.
DECODER_DATA_SHARES = (0.08, 0.008, 0.02, 0.02)
# Of the time left, for each attempt. A size is met at the first, which then has it all.
DECODER_ATTEMPT_SHARES = (0.25, 0.7, 1.0)
# Until they are measured: the share of the divergence that distillation leaves, and the power of the work
# that time goes by.
DECODER_LASTING, DECODER_ELASTICITY = 0.4, 0.8
# Standard errors of the search's own estimate. The final check's bound takes 1.3 of its own, smaller ones.
DECODER_CAUTION = 1.5
# Fewer experts take as long as all of them: Granite ran at 1.03x with half. So only a clear slowdown is
# refused.
DECODER_LEAST_SPEEDUP = 0.8
