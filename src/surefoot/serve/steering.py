"""Run a request that can be steered, and tell its client what was done."""

from dataclasses import replace

from surefoot.control.generation import Generation
from surefoot.control.ledger import added_up
from surefoot.control.legs import Written
from surefoot.control.scope import need_of, why_barred
from surefoot.engines.base import Body
from surefoot.errors import EngineError
from surefoot.run.tasks import together
from surefoot.serve.admission.seats import Seat
from surefoot.serve.apis.base import ClientRequest, encode
from surefoot.serve.auditing.answers import Gathered
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.auditing.auditor import AuditJob
from surefoot.serve.auditing.finish import Fork, unseeded
from surefoot.serve.choice import Choice
from surefoot.serve.client import Client, passed_on
from surefoot.serve.driver import ProxyDriver, Shared
from surefoot.serve.needs import is_open, read_ahead
from surefoot.serve.observe.request_record import ChoiceRecord, RequestRecord
from surefoot.settle.ending import EndWhenSettled
from surefoot.text.formats import left_open
from surefoot.text.splitter import split_output

_OURS_TO_BLAME = (400, 404, 422)  # the request was changed a little, so the upstream gets to see the original


class SteeredReply:
    def __init__(
        self,
        request: ClientRequest,
        choice: Choice,
        client: Client,
        record: RequestRecord,
        seat: Seat,
        control: bool,
    ) -> None:
        kind = seat.place[0].kind
        assert kind
        client.reply = client.api(request, kind, client.pending)
        self._shared = Shared(request, choice.steering, client, client.reply, control)
        self._client, self._record, self._seat, self._choice = client, record, seat, choice
        self._drivers: list[ProxyDriver] = []

    async def run(self, keep_text: bool, audited: bool) -> str | None:
        """Returns why the request has to be forwarded after all, which can be only while the client has had nothing."""
        shared, record, request, drivers = self._shared, self._record, self._shared.request, self._drivers
        # Only a policy that might end the thought needs the prompt, to see what the template has added.
        preset = shared.steering.preset
        may_end = preset.calibrated or record.model in self._choice.rules.guards  # which may put one in its place
        request.upstream.reads_prompt = bool(preset.own) or (may_end and not why_barred(request.asked))
        drivers.append(first := ProxyDriver(shared, request.upstream, self._seat))
        try:
            if reason := await first.prepare():
                return reason
            for choice in range(1, request.n):
                other = replace(first.request, choice=choice, spent=0)
                drivers.append(ProxyDriver(shared, other, self._seat.beside(), first.parser))
            for driver in drivers if audited else ():
                driver.gathered = Gathered(driver.engine)
            if reason := await self._generate(keep_text):
                return reason
        finally:
            record.upstream, record.moves = first.replica.http.name, sum(len(driver.failed) for driver in drivers)
            record.warning = record.warning or first.request.advice
        await self._conclude()
        return None

    async def _generate(self, keep_text: bool) -> str | None:
        shared, record, client, reason = self._shared, self._record, self._client, None
        record.status, record.reason = ("control", "control") if shared.control else ("watched", None)
        client.say(record.status, record.reason)
        upstream = self._drivers[0].request
        prompt = None if upstream.route == "completion" else upstream.prompt.text  # which is all that was read
        record.request = await read_ahead(shared.request.asked, prompt)
        record.kind = need_of(record.request).kind
        if (steering := self._choice.guarded(record)) is None:
            return "guard"
        shared.steering, record.preset = steering, steering.preset.name
        for driver in self._drivers:
            driver.begin(record.request)
        try:
            async with together() as group:
                for driver in self._drivers:
                    group.create_task(self._run_seated(driver))
        except EngineError as fault:
            if client.started or fault.status not in _OURS_TO_BLAME:
                raise
            client.pending.clear()
            reason = "cannot_resume"
        finally:
            if not reason:
                self._complete_record(keep_text)
        return reason

    async def _run_seated(self, driver: ProxyDriver) -> None:
        """Each choice has a seat of its own, and leaves it before the client has read all."""
        try:
            if driver.seat is not self._seat:
                self._client.on_stall.append(driver.seat.stand_up)
                await driver.sit_down()
            await driver.run()
            driver.seat.release(served=True)
        finally:
            if driver.seat is not self._seat:  # which the request keeps, in case it is forwarded after all
                driver.seat.release()

    def _complete_record(self, keep_text: bool) -> None:
        record, generations = self._record, [driver.generation for driver in self._drivers]
        if all(each.finish for each in generations):
            record.tokens = added_up([each.ledger for each in generations])
        for driver, generation in zip(self._drivers, generations, strict=True):
            transcript = generation.transcript
            written = transcript.written() if keep_text else Written()
            thinking, answer = split_output(written.whole, left_open(driver.request.prompt.text))
            start = written.whole.find(thinking[:100]) - len(written.opening)
            decisions = [(decision, transcript.statuses.get(id(decision))) for decision in transcript.decisions]
            injected = [cut.text for cut in generation.cuts]
            grounds = driver.policy.grounds if isinstance(driver.policy, EndWhenSettled) else None
            record.choices.append(
                ChoiceRecord(thinking, answer.lstrip(), generation.finish, decisions, injected, start, grounds)
            )
            record.waits += driver.waits
            record.resumed += generation.resumed
            warnings = (record.warning, generation.truncated, transcript.failure, *generation.warnings)
            record.warning = next(filter(None, warnings), None)
        if any(each.cuts for each in generations):
            record.status = "steered"
        elif record.status == "watched":
            record.reason = self._why_not(generations)

    def audit(self) -> AuditJob | None:
        """Of the first choice that was cut, once the reply is whole."""
        driver = next((each for each in self._drivers if each.generation.cuts), None)
        if not (driver and driver.gathered):
            return None
        generation, shared = driver.generation, self._shared
        text, filed = generation.transcript.written().text[: generation.cuts[0].keep], bool(generation.transcript.filed)
        fork = Fork(unseeded(driver.request), driver.parser, shared.request.stops, filed, text, generation.before_cuts)
        answer = driver.gathered.answer(generation.finish, generation.ledger.total)
        done = AuditRecord(self._record, driver.request.choice, shared.steering, answer)
        return AuditJob(
            done, fork.within(driver.engine), driver.seat.beside(), self._client.request.content.total_bytes
        )

    def _why_not(self, generations: list[Generation]) -> str:
        if any(each.transcript.failure for each in generations):
            return "failure"
        if declined := [status for choice in self._record.choices for _, status in choice.acts()]:
            return next((each for each in reversed(declined) if each != "late"), "late")  # which may follow any other
        if any(each.was_busy for each in self._drivers):  # a probe that was not made is no decision
            return "busy"
        if not any(each.transcript.thought for each in generations):
            return "no_thinking"
        return "open_request" if is_open(self._drivers[0].policy, self._record.request) else "nothing_to_skip"

    async def _conclude(self) -> None:
        client, record, api = self._client, self._record, self._shared.api
        generations, endings = [each.generation for each in self._drivers], [each.ending() for each in self._drivers]
        report: Body = {
            "steered": record.status == "steered",
            "reason": record.reason,
            "preset": record.preset,
            "tokens": record.token_fields(),
            "probes": sum(each.probes for each in generations),
            "cuts": [
                {"choice": index, "action": cut.decision.action, "after": cut.decision.sentence, "injected": cut.text}
                for index, generation in enumerate(generations)
                for cut in generation.cuts
            ],
        }
        if truncated := next(filter(None, (each.truncated for each in generations)), None):
            report["warning"] = truncated
        record.result = "ok"  # a client may hang up the moment that it has the ending
        if self._shared.request.stream:
            api.end(endings, report)
            await client.finish()
            return
        client.say(record.status, record.reason)
        headers = passed_on(client.response.headers, "content-type", "cache-control", "x-accel-buffering")
        headers["Content-Type"] = "application/json"
        await client.send(200, encode(api.whole(endings, report)), headers)
