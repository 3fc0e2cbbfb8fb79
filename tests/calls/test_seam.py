"""The meter wraps private methods of LangChain's, so a new version could open a way around it."""

import ast
import inspect

from langchain_core.language_models import BaseChatModel

from handrail.calls import install

REQUESTS = {
    "_generate",
    "_agenerate",
    "_stream",
    "_astream",
    "_stream_chat_model_events",
    "_astream_chat_model_events",
}


def test_every_method_that_sends_a_request_is_metered():
    install()
    [model] = ast.parse(inspect.getsource(BaseChatModel)).body
    senders = {
        method.name
        for method in model.body
        for node in ast.walk(method)
        if isinstance(node, ast.Attribute) and ast.unparse(node).removeprefix("self.") in REQUESTS
    }
    metered = {name for name, each in vars(BaseChatModel).items() if hasattr(each, "is_metered")}
    assert senders - REQUESTS == metered
