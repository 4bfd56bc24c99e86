"""What an owner is shown of a report, in a request for approval and in the log."""

from hushtorch.accounting import GaussianMechanism
from hushtorch.federated.remote import wire
from hushtorch.policy.federation import allowed_code
from hushtorch.policy.federation.limits import ReportLimits, split_of
from hushtorch.policy.federation.local_report import LocalReport
from hushtorch.policy.federation.samples import count_of
from hushtorch.policy.release import Release
from hushtorch.wording import counted, listed

RECIPIENT = "the coordinator"


def subject_of(job: wire.Job) -> str:
    """The ledger stores digests of these texts, so they must not change."""
    match job:
        case wire.TrainJob():
            return f"the report {job.method}"
        case wire.EvaluateJob():
            return f"the scores of the {job.split} set"
        case wire.PlanJob():
            return f"the result of the plan {job.plan}"
    return "the number of samples"


def release_of(
    request: wire.JobRequest,
    limits: ReportLimits,
    result: LocalReport | None,
    cost: GaussianMechanism | None,
    why_changed: str | None,
) -> Release:
    job, what, ops, data = request.job, subject_of(request.job), [], limits.data
    if isinstance(job, wire.TrainJob | wire.EvaluateJob):
        setup = job.setup
        what += f" in round {request.round}"
        model = allowed_code.config_entry(data, "models", setup.model)
        ops = [f"model {model}", f"loss {setup.loss.name}"]
        ops += [f"{each.name} {each.settings}" for each in setup.algorithm]
        ops += [f"lr {job.lr:g}, epochs {setup.epochs}, batch size {setup.batch_size}"]
        ops += [f"minibatch {setup.minibatch:g}"] if setup.minibatch else []
        if options := job.options:
            ops += [f"keeps {listed(options.local)} here"] if options.local else []
            if isinstance(job, wire.EvaluateJob):
                ops += [f"metric {each.name} {each.settings}" for each in options.metrics.values()]
                ops += ["each row's output and label"] if options.sends_outputs else []
            elif options.compress:
                ops += [f"compressed by {options.compress.name} {options.compress.settings}"]
        if result and result.recalled:
            ops += [f"uses {listed(result.recalled)}, kept here from earlier rounds"]
        if cost and setup.privacy:
            clip = setup.privacy.target.clip
            ops += [
                f"DP-SGD: {counted(cost.steps, 'step')}, sampling rate {cost.sampling_rate:.3g}, "
                f"clip {clip:g}, noise multiplier {cost.noise_multiplier:.3g}"
            ]
    elif isinstance(job, wire.PlanJob):
        ops = [f"plan {allowed_code.config_entry(data, 'plans', job.plan)}"]
        ops += [f"columns {listed(request.names.columns)}"] if request.names.columns else []
        ops += [f"classes {listed(request.names.classes)}"] if request.names.classes else []
    if sum_config := request.sum_config:
        holders = " and ".join(map(str, sum_config.aggregators))
        what += f", in shares to {holders}, for a sum over at least {sum_config.quorum} owners"
    shapes = [part.shape for part in result.spec.parts] if result else []
    shapes += [tuple(each.shape) for each in result.predictions] if result else []
    total = limits.rows(split := split_of(job))
    labelled = total if wire.is_private(job) else count_of(data, split)
    rows = {data.name: (labelled if result.rows is None else result.rows, total)} if result else {}
    warnings = _warnings(request, limits, result)
    if why_changed:
        warnings.append(f"{why_changed[0].upper()}{why_changed[1:]}.")
    return Release(what, RECIPIENT, [data.name], shapes, ops, warnings=warnings, rows=rows)


def _warnings(
    request: wire.JobRequest, limits: ReportLimits, result: LocalReport | None
) -> list[str]:
    if not result:
        return ["The work failed, or gave NaN or too much, and only that fact would leave."]
    job, warnings = request.job, []
    if limits.quorum and not request.sum_config:
        warnings.append("It is this owner's alone, and not part of a sum over `owners`.")
    if limits.budget and not wire.is_private(job):
        warnings.append("It has no noise, so the privacy budget does not cover it.")
    if isinstance(job, wire.TrainJob | wire.EvaluateJob) and not wire.is_private(job):
        warnings.append("The coordinator chose the weights, and with them could read single rows.")
    return warnings
