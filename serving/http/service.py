"""Take one request through the server: check its key, read its body, queue and prepare it, and await the model."""

import asyncio
import time

from litestar import Request
from litestar.datastructures import Headers

from omnijax.errors import BodyTooLargeError
from omnijax.limits import Limits
from omnijax.protocol.answers import Response
from serving.http.admission import Admission
from serving.http.caller import Caller
from serving.http.channel import DeclinedError, RawRequest
from serving.http.failures import ServerError
from serving.http.keys import ApiKeys
from serving.http.metrics import Metrics
from serving.http.options import ServerOptions
from serving.http.preparing import Arrival, Preparer
from serving.http.scheduler import Dispatcher, Submission
from serving.http.tracing import Trace
from serving.http.uploads import Uploads


class Service:
    def __init__(self, scheduler: Dispatcher, limits: Limits, options: ServerOptions) -> None:
        self.scheduler = scheduler
        self.keys = ApiKeys(options.api_keys)
        self.uploads = Uploads(limits, options)
        self.admission = Admission(options.max_queue, options.max_queue_bytes)
        self.metrics = Metrics(scheduler, self.admission, self.uploads)
        self.draining = False
        self.deadline = options.deadline
        self._preparer = Preparer(scheduler, limits)

    async def answer(self, request: Request) -> Response:
        trace, caller, headers = Trace.of(request.scope), Caller(request), request.headers
        deadline = asyncio.get_running_loop().time() + self.deadline
        try:
            tenant = self.keys.tenant(headers.get("authorization", ""))
            self.scheduler.check_ready()
            raw = RawRequest(await self.uploads.read(caller), headers.get("content-type", ""), tenant)
            with self.admission.place() as hold:
                hold(len(raw.data))
                arrival = Arrival(Submission(), raw, hold)
                del raw
                async with asyncio.timeout_at(deadline):
                    response = await self._await_model(arrival, headers, caller, trace)
        except TimeoutError:
            reason = f"there was no answer within the deadline of {self.deadline:g} s (--deadline)"
            raise ServerError(504, "deadline_exceeded", reason) from None
        except (ServerError, BodyTooLargeError):
            await caller.discard_rest()
            raise
        trace.usage = {name: response["usage"][name] for name in ("input_tokens", "computed_tokens")}
        return response

    def close(self) -> None:
        self._preparer.close()
        self.scheduler.stop()

    async def _await_model(self, arrival: Arrival, headers: Headers, caller: Caller, trace: Trace) -> Response:
        assert arrival.raw
        began, encoding = time.perf_counter(), headers.get("content-encoding", "")
        alone = self.admission.requests == 1
        try:
            if not encoding and self.scheduler.submit_raw(arrival.submission, arrival.raw, alone=alone):
                try:
                    return await caller.while_present(asyncio.wrap_future(arrival.submission.response))
                except DeclinedError:
                    arrival.submission = Submission()
            self.scheduler.stop_spinning()
            self._preparer.begin(arrival, encoding)
            return await caller.while_present(asyncio.wrap_future(arrival.submission.response))
        finally:
            # Whatever ends the wait drops the work, at whichever stage it is.
            arrival.submission.response.cancel()
            arrival.raw = None
            trace.seconds |= arrival.submission.stages(began)
