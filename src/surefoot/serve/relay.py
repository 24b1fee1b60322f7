"""Run a request that can be steered, and tell its client what was done."""

import msgspec

from surefoot.control.scope import why_open
from surefoot.run.reply import Ledger
from surefoot.run.tasks import together
from surefoot.serve.account import Account, Choice
from surefoot.serve.ask import Body
from surefoot.serve.client import passed_on
from surefoot.serve.faults import Broken, Unsteerable
from surefoot.serve.fleet import Place
from surefoot.serve.footing import Footing, Job
from surefoot.serve.strand import Strand
from surefoot.text.thinking import left_open

_OURS_TO_BLAME = (400, 404, 422)  # the request was changed a little, so the upstream gets to see the original


async def relay(job: Job, place: Place, account: Account, keep_text: bool) -> None:
    """Raises Unsteerable only while the client has had nothing."""
    footings = [Footing(job, 0, place)]
    strands: list[Strand] = []
    try:
        await footings[0].prepare()
        for index in range(1, job.ask.n):  # beside the first, whose prompt is in that replica's cache
            footings.append(Footing(job, index, footings[0].place, like=footings[0]))
        account.status, account.reason = ("control", "control") if job.control else ("watched", None)
        job.client.say(account.status, account.reason)
        strands = [Strand(job, index, footing) for index, footing in enumerate(footings)]
        try:
            await _run_all(strands)
        except Broken as fault:
            if not job.client.started and fault.status in _OURS_TO_BLAME:
                job.client.pending.clear()
                strands = []
                raise Unsteerable("cannot_resume") from fault
            for strand in strands:
                strand.transcript.close()
            raise
    finally:
        for footing in footings:
            footing.release()
        account.upstream = footings[0].replica.link.url
        account.moves = sum(len(footing.failed) for footing in footings)
        if strands:
            _account_for(job, strands, account, keep_text)
    await _conclude(job, strands, account)


async def _run_all(strands: list[Strand]) -> None:
    async with together() as group:
        for strand in strands:
            group.create_task(strand.run())


def _account_for(job: Job, strands: list[Strand], account: Account, keep_text: bool) -> None:
    account.request = strands[0].request
    ledgers = [strand.tally.ledger for strand in strands]
    rereads = [ledger.reread for ledger in ledgers if ledger.reread is not None]
    if all(strand.ending for strand in strands):
        account.tokens = Ledger(
            prompt=ledgers[0].prompt,
            kept=sum(ledger.kept for ledger in ledgers),
            injected=sum(ledger.injected for ledger in ledgers),
            discarded=sum(ledger.discarded for ledger in ledgers),
            probe=sum(strand.footing.probe_tokens for strand in strands),
            reread=sum(rereads) if len(rereads) == len(ledgers) else None,
            estimated=any(ledger.estimated for ledger in ledgers),
        )
    for strand in strands:
        transcript, choice = strand.transcript, Choice()
        if keep_text:
            written = transcript.written()
            choice = Choice.of(written.opening + written.text, left_open(strand.footing.prompt.text))
        choice.finish = strand.ending.finish if strand.ending else None
        choice.decisions = [(decision, transcript.statuses.get(decision.start)) for decision in transcript.decisions]
        choice.injected = [cut.text for cut in strand.cuts]
        account.choices.append(choice)
        account.waits += strand.waits
        account.resumed += [strand.tally.resumed] if strand.tally.resumed else []
        account.warning = account.warning or transcript.failure or strand.warning
    if any(strand.cuts for strand in strands):
        account.status = "steered"
    elif account.status == "watched":
        account.reason = _why_not(job, strands, account)


def _why_not(job: Job, strands: list[Strand], account: Account) -> str:
    if any(strand.transcript.failure for strand in strands):
        return "failure"
    if declined := [status for choice in account.choices for _, status in choice.acts()]:
        return declined[-1]
    if not any(strand.transcript.thought for strand in strands):
        return "no_thinking"
    return "open_request" if job.steering.preset.calibrated and why_open(account.request) else "nothing_to_skip"


async def _conclude(job: Job, strands: list[Strand], account: Account) -> None:
    client, endings = job.client, [strand.ending for strand in strands if strand.ending]
    report: Body = {
        "steered": account.status == "steered",
        "reason": account.reason,
        "preset": account.preset,
        "tokens": account.token_fields(),
        "cuts": [
            {"choice": index, "action": cut.decision.action, "after": cut.decision.sentence, "injected": cut.text}
            for index, strand in enumerate(strands)
            for cut in strand.cuts
        ],
    }
    account.result = "ok"  # a client may hang up the moment that it has the ending
    if job.wire.streams:
        job.wire.end(endings, report)
        await client.finish()
        return
    client.say(account.status, account.reason)
    headers = passed_on(client.response.headers, "content-type", "cache-control", "x-accel-buffering")
    headers["Content-Type"] = "application/json"
    await client.send(200, msgspec.json.encode(job.wire.whole(endings, report)), headers)
