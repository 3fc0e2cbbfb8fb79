"""`Workflow`: the user's own LangGraph graph, with caps, a budget, stepping, forks and replay."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.types import Command

from handrail.address import Database
from handrail.agents.user_graph import AnyGraph, UserGraph, without_checkpointer
from handrail.engine.driver import RunDriver
from handrail.engine.history import StepRef, load_recording, step_in
from handrail.engine.hooks import Hooks, OnFinish
from handrail.engine.resume import Warn, warn_at_caller
from handrail.engine.runner import Runner
from handrail.engine.workflow_run import WorkflowRun, check_graph
from handrail.errors import InputError
from handrail.graph.workflow import wire_workflow
from handrail.models import Goal, Limits, Price, Role, Task
from handrail.models.graphs import GRAPH
from handrail.runtime.context import Location
from handrail.runtime.playback import ReachedLastStep
from handrail.runtime.streams import WORKFLOW_OPTIONS
from handrail.secrets import Secrets
from handrail.state import Roster
from handrail.state.values import stored_alone
from handrail.views.snapshot import Result, draw


class Workflow(Runner):
    """Runs your own LangGraph graph, unchanged, inside one set of limits.

    A step is one superstep, in the graph or in a subgraph at any depth. A reached cap is not an
    exception: the `Result` has the reason, and the graph's state so far as its `output`.

    Args:
        graph: A `StateGraph`, compiled or not. Its own checkpointer is not used.
        limits: The caps of each run. `max_steps` is 1,000 by default. The graph's own concurrency
            stands unless you set `max_children`.
        config: LangGraph's config for every run. Each call may add to it. It is never stored.
        context: LangGraph's context for every run, unless the call has one. It is never stored.
        prices: By the name of a model, its price. A dollar cap needs this for each model whose
            price handrail does not know, such as a local one.
        max_output_tokens: The most tokens in one reply of any model.
        notify: Apprise URLs that are told of a question, a stop and the end.
        on_finish: A shell command, or a function of the `Result`, to run when a run is done.

    Raises:
        InputError: If `graph` is not a `StateGraph`.

    Example:
        >>> from typing_extensions import TypedDict
        >>> from langgraph.graph import START, StateGraph
        >>> from handrail import Limits, Workflow
        >>> class State(TypedDict):
        ...     count: int
        >>> graph = StateGraph(State).add_node("add", lambda state: {"count": state["count"] + 1})
        >>> graph = graph.add_edge(START, "add").add_edge("add", "add")
        >>> result = Workflow(graph, limits=Limits(max_steps=3)).run({"count": 0})
        >>> print(result.status, result.reason, result.output)
        stopped max_steps {'count': 3}
    """

    def __init__(
        self,
        graph: AnyGraph,
        limits: Limits | None = None,
        *,
        config: RunnableConfig | None = None,
        context: Any = None,
        prices: Mapping[str, Price] | None = None,
        max_output_tokens: int | None = None,
        notify: str | Sequence[str] = (),
        on_finish: OnFinish = None,
    ) -> None:
        self.graph, self._given_limits = graph, limits
        self._user_graph = UserGraph(without_checkpointer(graph), config or {}, context)
        self._role = Role(
            id=GRAPH,
            agent=self._user_graph,
            prices=dict(prices or {}),
            max_output_tokens=max_output_tokens,
        )
        super().__init__(
            Roster([self._role], limits), wire_workflow, Location(), Hooks(notify, on_finish)
        )

    def run(
        self,
        input: Any,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        config: RunnableConfig | None = None,
        context: Any = None,
        executor: str | None = None,
    ) -> Result:
        """Run the graph until it ends, stops at a cap or an error, or waits for a person.

        Args:
            input: The graph's input, as for its `invoke`.
            db: The path of a SQLite file, or a Postgres URL. Without it, the run is kept in memory
                for as long as the workflow exists.
            run_id: The id of the new run. By default it is made from the graph's name and the time.
            config: LangGraph's config, with such keys as `configurable` and `callbacks`.
            context: LangGraph's context.
            executor: A `temporal://` URL, to run the graph on a worker (see `worker`). Needs `db`.

        Raises:
            InputError: If the input holds an API key, or if `run_id` exists already.
        """
        return self.start(
            input, db, run_id, config=config, context=context, executor=executor
        ).finish()

    async def arun(
        self, input: Any, db: Database | None = None, run_id: str | None = None, **options: Any
    ) -> Result:
        """Do the same as `run`, with the graph on the caller's event loop."""
        return await self.start(input, db, run_id, **options).afinish()

    def stream(
        self, input: Any, db: Database | None = None, run_id: str | None = None, **options: Any
    ) -> Iterator[Any]:
        """Do the same as `run`, and yield what the graph's own `stream` would.

        It also takes `stream_mode`, `subgraphs` and `version`. A run that stops gives a warning.
        To have its `Result` instead, use `Run.stream`.
        """
        streaming, warn = _take_stream_options(options), warn_at_caller()
        yield from (run := self.start(input, db, run_id, **options)).stream(**streaming)
        _warn_if_stopped(run, warn)

    async def astream(
        self, input: Any, db: Database | None = None, run_id: str | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        """Do the same as `stream`, with the graph on the caller's event loop."""
        streaming, warn = _take_stream_options(options), warn_at_caller()
        run = self.start(input, db, run_id, **options)
        async with aclosing(run.astream(**streaming)) as chunks:
            async for chunk in chunks:
                yield chunk
        _warn_if_stopped(run, warn)

    def resume(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        config: RunnableConfig | None = None,
        context: Any = None,
        executor: str | None = None,
    ) -> Result:
        """Continue a stored run, and return its `Result`. No finished node runs again.

        Args:
            run_id: The id of the run.
            db: The database that the run was started with.
            limits: Only the fields that you set change. The run keeps its other limits, except
                where you have edited this workflow's own.
            answers: By question id, the value that the node's `interrupt` returns.
            config: As for `run`. A run does not store it, so give it again.
            context: As for `run`. A run does not store it, so give it again.
            executor: As for `run`.

        Raises:
            InputError: If there is no such run, if an argument does not fit it, or if it has had
                a `configurable` key or a context that is now missing.
            RunBusy: If the run is already being driven.
        """
        return self.open(
            run_id, db, limits, answers, config=config, context=context, executor=executor
        ).finish()

    async def aresume(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Result:
        """Do the same as `resume`, with the graph on the caller's event loop."""
        return await self.open(run_id, db, limits, answers, **options).afinish()

    def start(
        self,
        input: Any,
        db: Database | None = None,
        run_id: str | None = None,
        *,
        config: RunnableConfig | None = None,
        context: Any = None,
        executor: str | None = None,
    ) -> WorkflowRun:
        """Return a new `Run`. Nothing runs or is stored until you step through it or finish it.

        The arguments are those of `run`.
        """
        if input is None or isinstance(input, Command):
            raise InputError(
                f"a new run needs the graph's input, not {input!r}. To continue a run, "
                "call `resume(run_id, answers=...)`"
            )
        stored, key = stored_alone(input, self._user_graph.objects, Secrets())
        if key:
            raise InputError(
                f"the input holds the value of {key}. The state is stored and keys never are, "
                "so pass it in `context` or `config`, or read it from the environment"
            )
        settings = merge_configs(self._user_graph.config, config).get("configurable", {})
        if getattr(self.graph, "checkpointer", None) and "thread_id" in settings:
            warn_at_caller()(
                "a workflow does not use the graph's checkpointer, so this run does not continue "
                "the thread. Give the earlier messages in the input"
            )
        name = self._user_graph.graph.name
        goal = Goal(id="workflow" if name == "LangGraph" else name, tasks=[Task(id=GRAPH)])
        driver = self._new_driver(goal, run_id, db, executor)
        driver.first = {"input": stored}
        return self._with_settings(driver, config, context)

    def open(
        self,
        run_id: str,
        db: Database | None = None,
        limits: Limits | None = None,
        answers: Mapping[str, Any] | None = None,
        *,
        config: RunnableConfig | None = None,
        context: Any = None,
        executor: str | None = None,
    ) -> WorkflowRun:
        """Return a stored run as a `Run`, to inspect, fork, step through or finish.

        The arguments are those of `resume`. They take effect only when the run continues.
        """
        driver = self._stored_driver(run_id, db, executor, limits, answers)
        return self._with_settings(driver, config, context)

    def load(
        self, path: str | os.PathLike[str], step: StepRef | None = None, *, input: Any = None
    ) -> WorkflowRun:
        """Replay a recording into a `Run` in memory, which can then continue with real nodes.

        Args:
            path: A file that `Run.save` wrote.
            step: The step to stop after. By default, the last one.
            input: An input to compare with the recorded one, as for `replay`.
        """
        recording, roster, location = self.recording(path), self.roster, self._location
        with suppress(ReachedLastStep):
            check_graph(
                recording, roster, location, given=input, last_step=step_in(recording, step)
            )
        return WorkflowRun(load_recording(recording, self.wire, roster, location, None, step))

    def replay(
        self, run_id: str | os.PathLike[str], db: Database | None = None, *, input: Any = None
    ) -> Result:
        """Send a run's recorded updates through today's reducers and edges. No node is called.

        Args:
            run_id: The id of a stored run, or the path of a file that `Run.save` wrote.
            db: The database of a stored run.
            input: An input to compare with the recorded one, so that a changed input is noticed.

        Raises:
            Divergence: At the first step after which the state or the next nodes differ.
        """
        recording = self._recording_of(run_id, db, with_calls=True)
        return check_graph(recording, self.roster, self._location, given=input)

    def rerun(
        self,
        run_id: str | os.PathLike[str],
        db: Database | None = None,
        *,
        input: Any = None,
        ignore: Sequence[str] = (),
    ) -> Result:
        """Do the same as `replay`, and run the nodes too. It needs no key or network.

        Calls of models, of LangChain tools and of `durable` functions are answered from the
        recording. Ids, local paths, and dates that have moved with the clock may differ.

        Args:
            run_id: The id of a stored run, or the path of a file that `Run.save` wrote.
            db: The database of a stored run.
            input: An input to compare with the recorded one.
            ignore: More that may differ, as regular expressions. Each is for text in a request or
                in the state, and for the name of a field or a key, such as `seed`.

        Raises:
            Divergence: At the first request, update or state that differs from the recorded one.
        """
        recording = self._recording_of(run_id, db, with_calls=True)
        return check_graph(
            recording, self.roster, self._location, given=input, ignore=ignore, runs_nodes=True
        )

    def __repr__(self) -> str:
        return f"<Workflow of {', '.join(self._user_graph.outline.nodes)}>"

    def _repr_html_(self) -> str:
        return draw("team", roster=self.roster, location=self._location)

    def _with_settings(
        self, driver: RunDriver, config: RunnableConfig | None, context: Any
    ) -> WorkflowRun:
        if config or context is not None:
            if driver.executor:
                raise InputError(
                    "`config` and `context` are never stored, so they cannot reach a worker. "
                    "Give them to the `Workflow(...)` that the worker is made from"
                )
            graph = self._user_graph.with_settings(config, context)
            role = self._role.model_copy(update={"agent": graph})
            driver.roster = Roster([role], self._given_limits)
        return WorkflowRun(driver)


def _warn_if_stopped(run: WorkflowRun, warn: Warn) -> None:
    if run.result and run.result.reason:
        warn(f"run {run.run_id!r} has stopped: {run.result.ledger[-1].reason}")


def _take_stream_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in options.keys() & WORKFLOW_OPTIONS}
