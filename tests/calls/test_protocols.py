"""The adapters, with no network. The real SDKs write the requests and read the streams."""

import copy
import json
from typing import get_args

import anthropic
import botocore.session
import httpx2
import openai
import pytest
from google import genai
from langchain_core.messages import AIMessage, AIMessageChunk
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.chat_completion import Choice
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response import IncompleteDetails
from pydantic import TypeAdapter

from handrail.calls import stop_reason
from handrail.calls.errors import error_in
from handrail.calls.protocols import PROTOCOLS, protocol_for

CHAT, RESPONSES, MESSAGES, GEMINI = (
    PROTOCOLS[name] for name in ("chat_completions", "responses", "messages", "generate_content")
)
HI = [{"role": "user", "content": "hi"}]
CONTENTS = [{"role": "user", "parts": [{"text": "hi"}]}]
GEMINI_PATH = "/v1beta/models/gemini-2.5-pro:generateContent"
VERTEX = "/v1/projects/p/locations/global/publishers"
SCHEMA = {"type": "object", "properties": {"city": {"description": 'A "große"\nStadt'}}}

REQUESTS = {
    CHAT: ("/v1/chat/completions", {"model": "gpt-4o", "messages": HI}),
    RESPONSES: ("/v1/responses", {"model": "gpt-5", "input": HI}),
    MESSAGES: ("/v1/messages", {"model": "claude-haiku-4-5", "messages": HI, "max_tokens": 9000}),
    GEMINI: (GEMINI_PATH, {"contents": CONTENTS}),
}


def function(number, arguments):
    call = {"name": "look", "arguments": arguments}
    return {"id": f"call_{number}", "type": "function", "function": call}


LOGPROB = {"token": "Hello", "logprob": -0.5, "bytes": [72], "top_logprobs": []}
CITATION = {"type": "url_citation", "url": "u", "title": "t", "start_index": 0, "end_index": 5}
REPLIES = {
    CHAT: {
        "id": "chat_1",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4o",
        "novelty": {"kept": True},
        "choices": [
            {
                "index": 0,
                "finish_reason": "tool_calls",
                "logprobs": {"content": [LOGPROB], "refusal": None},
                "message": {
                    "role": "assistant",
                    "content": "Hello",
                    "reasoning_content": "Hm",
                    "tool_calls": [function(1, '{"city": "Oslo"}'), function(2, "{}")],
                },
            },
            {
                "index": 1,
                "finish_reason": "stop",
                "logprobs": None,
                "message": {"role": "assistant", "content": "Bye"},
            },
        ],
        "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
    },
    RESPONSES: {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": "gpt-5",
        "status": "completed",
        "error": None,
        "incomplete_details": None,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "output": [
            {
                "type": "reasoning",
                "id": "rs_1",
                "summary": [{"type": "summary_text", "text": "Hm"}],
                "encrypted_content": "c2VjcmV0",
            },
            {
                "type": "message",
                "id": "msg_1",
                "role": "assistant",
                "status": "completed",
                "content": [{"type": "output_text", "text": "Hello", "annotations": [CITATION]}],
            },
            {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "look"}
            | {"arguments": '{"city": "Oslo"}'},
            {"type": "custom_tool_call", "id": "ct_1", "call_id": "call_2", "name": "patch"}
            | {"input": "+ a line"},
        ],
        "usage": {
            "input_tokens": 10,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 5,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 15,
        },
    },
    MESSAGES: {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "claude-haiku-4-5",
        "stop_reason": "tool_use",
        "stop_sequence": None,
        "content": [
            {"type": "thinking", "thinking": "Hm", "signature": "c2ln"},
            {"type": "redacted_thinking", "data": "c2VjcmV0"},
            {
                "type": "text",
                "text": "Hello",
                "citations": [
                    {"type": "web_search_result_location", "url": "u", "title": "t"}
                    | {"cited_text": "c", "encrypted_index": "e"}
                ],
            },
            {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {"city": "Oslo"}},
        ],
        "usage": {"input_tokens": 10, "output_tokens": 5},
    },
    GEMINI: {
        "responseId": "r_1",
        "modelVersion": "gemini-2.5-pro",
        "candidates": [
            {
                "finishReason": "STOP",
                "content": {
                    "role": "model",
                    "parts": [
                        {"text": "Hm", "thought": True},
                        {"text": "Hello"},
                        {"functionCall": {"name": "look", "args": {"city": "Oslo"}}}
                        | {"thoughtSignature": "c2ln"},
                    ],
                },
            }
        ],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5},
    },
}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}

every_protocol = pytest.mark.parametrize("protocol", REQUESTS, ids=lambda each: each.name)


def terms(protocol, **fields):
    path, body = REQUESTS[protocol]
    return protocol.terms(path, body | fields)


def terms_with(protocol, part, **fields):
    """Return the terms of a request whose one message has this part."""
    key = {RESPONSES: "input", GEMINI: "contents"}.get(protocol, "messages")
    message = {"role": "user", "parts" if protocol is GEMINI else "content": [part]}
    return terms(protocol, **{key: [message]}, **fields)


def events_of(protocol, body=WITH_USAGE):
    lines = b"".join(protocol.events(body, REPLIES[protocol])).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def read(protocol, events, body=WITH_USAGE):
    stream = protocol.stream(body)
    return stream, [stream.add(event) for event in events]


def client_for(protocol):
    """Return an HTTP client whose server streams the protocol's reply, if it knows the request."""

    def answer(request):
        body = json.loads(request.content)
        assert protocol_for(request.url.path, body) is protocol
        content = b"".join(protocol.events(body, REPLIES[protocol]))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=content)

    return httpx2.Client(transport=httpx2.MockTransport(answer))


def contains(whole, part):
    """Return whether `whole` has all that `part` has. An SDK adds fields of its own."""
    if isinstance(part, dict):
        return all(contains(whole.get(key), value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def chunk(delta, index=0, **fields):
    return {"choices": [{"index": index, "delta": delta} | fields]}


@pytest.mark.parametrize(
    ("path", "body", "name", "model"),
    [
        ("/api/v1/chat/completions/", {"model": "a/b", "messages": HI}, "chat_completions", "a/b"),
        ("/openai/deployments/mine/chat/completions", {"messages": HI}, "chat_completions", "mine"),
        ("/backend-api/codex/responses", {"model": "m", "input": []}, "responses", "m"),
        ("/v1/responses", {"prompt": {"id": "pmpt_1"}}, "responses", ""),
        ("/v1/responses/compact", {"model": "m", "input": []}, "responses_compact", "m"),
        ("/v1/messages", {"model": "m", "messages": HI, "max_tokens": 1}, "messages", "m"),
        (
            f"{VERTEX}/anthropic/models/claude@1:streamRawPredict",
            {"anthropic_version": "v", "messages": HI},
            "messages",
            "claude@1",
        ),
        (f"{VERTEX}/google/models/g:streamGenerateContent", {"contents": []}, GEMINI.name, "g"),
        ("/v1/embeddings", {"model": "m", "input": "hi"}, "embeddings", "m"),
        ("/v1beta/models/g:batchEmbedContents", {"requests": []}, "embed_content", "g"),
        ("/models/embedding:predict", {"instances": []}, "embed_content", "embedding"),
    ],
)
def test_a_model_call_is_known_on_any_server(path, body, name, model):
    assert protocol_for(path, body) is PROTOCOLS[name]
    assert PROTOCOLS[name].terms(path, body).model == model


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/channels/1/messages", {"content": "hi"}),
        ("/api/messages", {"messages": HI}),
        ("/v1/threads/thread_1/messages", HI[0]),
        ("/surveys/1/responses", {"input": "yes"}),
        ("/v1/chat/completions/chat_1", {"metadata": {}}),
        (f"{VERTEX}/google/models/imagen:predict", {"instances": []}),
    ],
)
def test_other_requests_are_not_model_calls(path, body):
    assert protocol_for(path, body) is None


@pytest.mark.parametrize(
    ("protocol", "path", "count_path", "fields"),
    [
        (RESPONSES, "/v1/responses", "/v1/responses/input_tokens", {"model", "input"}),
        (MESSAGES, "/v1/messages", "/v1/messages/count_tokens", {"model", "messages"}),
        (
            MESSAGES,
            f"{VERTEX}/anthropic/models/claude:rawPredict",
            f"{VERTEX}/anthropic/models/count-tokens:rawPredict",
            {"model", "messages"},
        ),
        (GEMINI, "/models/g:generateContent", "/models/g:countTokens", {"generateContentRequest"}),
        (GEMINI, f"{VERTEX}/g:streamGenerateContent", f"{VERTEX}/g:countTokens", {"contents"}),
    ],
)
def test_the_input_is_counted_by_a_request_that_is_no_model_call(
    protocol, path, count_path, fields
):
    asked, body = protocol.count_request(path, REQUESTS[protocol][1] | {"stream": True})
    assert (asked, set(body)) == (count_path, fields)
    assert protocol_for(asked, body | {"anthropic_version": "v"}) is None
    assert protocol.counted({"totalTokens" if protocol is GEMINI else "input_tokens": 7}) == 7


@pytest.mark.parametrize(
    ("protocol", "tool"),
    [
        (CHAT, {"type": "function", "function": {"name": "look", "parameters": SCHEMA}}),
        (RESPONSES, {"type": "function", "name": "look", "parameters": SCHEMA}),
        (MESSAGES, {"name": "look", "input_schema": SCHEMA}),
        (GEMINI, {"function_declarations": [{"name": "look", "parameters": SCHEMA}]}),
    ],
)
def test_a_tools_schema_is_plain_text_with_its_keys(protocol, tool):
    found = terms(protocol, tools=[tool])
    assert {"look", "city", '"große"', "Stadt", "hi"} <= set(found.text.split())
    assert found.overhead > terms(protocol).overhead + 50
    assert not found.is_open_ended


def test_the_arguments_of_a_tool_are_text_even_if_they_look_like_a_file():
    call = {"type": "tool_use", "name": "save", "input": {"type": "file", "lines": [12]}}
    found = terms_with(MESSAGES, call)
    assert found.text.endswith("save type file lines 12")
    assert not found.is_open_ended


@pytest.mark.parametrize(
    ("protocol", "part", "tokens"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,DATA"}}, 1445),
        (RESPONSES, {"type": "input_image", "file_id": "DATA"}, 1190),
        (MESSAGES, {"type": "image", "source": {"type": "url", "url": "DATA"}}, 4784),
        (GEMINI, {"inline_data": {"mime_type": "image/png", "data": "DATA"}}, 2240),
    ],
)
def test_an_image_counts_as_the_largest_one_and_not_as_its_data(protocol, part, tokens):
    found = terms_with(protocol, part)
    assert "DATA" not in found.text
    assert tokens <= found.overhead < 8000
    assert not found.is_open_ended


@pytest.mark.parametrize(
    ("model", "tokens"),
    [("gpt-4.1-mini", 4096 * 1.62), ("gpt-5.2", 4096 * 1.2), ("gpt-5.6-sol", 30_000 * 1.2)],
)
def test_the_largest_image_depends_on_the_model(model, tokens):
    assert terms_with(RESPONSES, {"type": "input_image"}, model=model).overhead >= tokens


@pytest.mark.parametrize(
    ("protocol", "part"),
    [
        (CHAT, {"type": "file", "file": {"file_id": "f"}}),
        (RESPONSES, {"type": "input_file", "file_url": "u"}),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "JVBE"}}),
        (GEMINI, {"fileData": {"fileUri": "u"}}),
    ],
)
def test_a_file_may_be_of_any_size(protocol, part):
    assert terms_with(protocol, part).is_open_ended


@pytest.mark.parametrize(
    ("protocol", "fields", "fees"),
    [
        (CHAT, {"web_search_options": {}}, {"web_searches": 20}),
        (RESPONSES, {"tools": [{"type": "web_search"}], "max_tool_calls": 2}, {"web_searches": 2}),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, {"storage_searches": 20}),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, {}),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, {}),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, {}),
        (RESPONSES, {"multi_agent": {"enabled": True}}, {}),
        (GEMINI, {"continuationToken": "c2ln"}, {}),
        (RESPONSES, {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}, {}),
        (MESSAGES, {"tools": [{"type": "web_search_2025", "max_uses": 3}]}, {"web_searches": 3}),
        (MESSAGES, {"mcp_servers": [{"url": "u"}]}, {}),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, {}),
        (GEMINI, {"tools": [{"google_search": {}}]}, {"web_searches": 1}),
        (GEMINI, {"tools": [{"urlContext": {}}]}, {}),
    ],
)
def test_work_on_the_server_can_be_neither_bounded_nor_counted(protocol, fields, fees):
    path, body = REQUESTS[protocol]
    found = terms(protocol, **fields)
    assert (found.is_open_ended, found.worst_counts) == (True, fees)
    assert protocol.count_request(path, body | fields) is None


@pytest.mark.parametrize(
    ("protocol", "fields", "is_open_ended"),
    [
        (RESPONSES, {"conversation": "conv_1"}, True),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, True),
        (RESPONSES, {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}, True),
        (RESPONSES, {"input": REPLIES[RESPONSES]["output"]}, False),
        (RESPONSES, {"tools": [{"type": "local_shell"}, {"type": "apply_patch"}]}, False),
        (MESSAGES, {"tools": [{"type": "bash_20250124"}, {"type": "text_editor_20250728"}]}, False),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, False),
        (GEMINI, {"cached_content": "cachedContents/1"}, True),
    ],
)
def test_stored_input_is_open_ended_and_the_callers_tools_are_not(protocol, fields, is_open_ended):
    assert terms(protocol, **fields).is_open_ended is is_open_ended


def test_the_terms_have_what_multiplies_the_cost():
    assert terms(CHAT, n=3, service_tier="flex").choices == 3
    assert terms(GEMINI, generation_config={"candidate_count": 2}).choices == 2
    assert terms(RESPONSES, previous_response_id="resp_0").continues == "resp_0"
    assert terms(RESPONSES, service_tier="priority").tier == "priority"
    assert terms(MESSAGES, speed="fast").tier == "fast"


def test_claude_writes_to_its_cache_only_where_it_is_asked_to():
    def dearest(**mark):
        return terms_with(MESSAGES, {"type": "text", "text": "hi", "cache_control": mark})

    assert dearest().dearest_input == "input_tokens"
    assert dearest(type="ephemeral").dearest_input == "cache_write_tokens"
    assert dearest(type="ephemeral", ttl="1h").dearest_input == "cache_write_1h_tokens"
    assert dearest(type="ephemeral").text == dearest().text


def test_openai_keeps_a_part_for_twelve_hours_if_the_request_or_the_part_says_so():
    part = {"type": "input_text", "text": "hi", "prompt_cache_breakpoint": {"ttl": "12h"}}
    for found in terms_with(RESPONSES, part), terms(RESPONSES, prompt_cache_options={"ttl": "12h"}):
        assert found.dearest_input == "cache_write_12h_tokens"


def test_a_request_that_only_fills_claudes_cache_has_no_output():
    found = terms(MESSAGES, max_tokens=0)
    assert (found.limit, found.least) == (0, 0)


def test_the_least_limit_is_above_the_thinking_budget_but_not_above_the_callers_limit():
    assert terms(MESSAGES, thinking={"budget_tokens": 2000}).least == 2001
    for budget, least in ((512, 513), (-1, 16)):
        config = {"thinkingConfig": {"thinking_budget": budget}}
        assert terms(GEMINI, generationConfig=config).least == least
    assert terms(MESSAGES, max_tokens=1).least == 1


@every_protocol
def test_a_limit_is_set_on_a_copy(protocol):
    path, body = REQUESTS[protocol]
    before = copy.deepcopy(body)
    assert protocol.terms(path, protocol.with_limit(body, 77)).limit == 77
    assert body == before


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"model": "o3"}, {"max_completion_tokens"}),
        ({"model": "gpt-5", "max_tokens": None}, {"max_completion_tokens"}),
        ({"model": "prod-GPT5-mini"}, {"max_completion_tokens"}),
        ({"model": "azure/o4-mini"}, {"max_completion_tokens"}),
        ({"model": "gpt-oss-20b"}, {"max_tokens"}),
        ({"model": "gpt-4o", "max_tokens": 99}, {"max_tokens"}),
        ({"max_tokens": 9, "max_completion_tokens": 9}, {"max_tokens", "max_completion_tokens"}),
    ],
)
def test_a_chat_limit_goes_in_the_field_that_the_server_knows(body, fields):
    limited = CHAT.with_limit(body, 5)
    assert {key: limited[key] for key in limited if key != "model"} == dict.fromkeys(fields, 5)


def test_a_gemini_limit_replaces_one_in_snake_case():
    body = {"generation_config": {"max_output_tokens": 99, "seed": 1}}
    assert GEMINI.with_limit(body, 5) == {"generation_config": {"maxOutputTokens": 5, "seed": 1}}


def test_a_subscription_and_a_compaction_accept_no_limit():
    body = REQUESTS[RESPONSES][1]
    paths = ("/v1/responses", "/backend-api/codex/responses", "/v1/responses/compact")
    accepted = [protocol_for(path, body).terms(path, body).accepts_limit for path in paths]
    assert accepted == [True, False, False]


def test_embeddings_have_only_input_which_may_be_tokens():
    embeddings, gemini = PROTOCOLS["embeddings"], PROTOCOLS["embed_content"]
    found = embeddings.terms("/embeddings", {"model": "m", "input": [[1, 2, 3], [4, 5]]})
    assert (found.text, found.overhead, found.limit) == ("", 5, 0)
    requests = [{"model": "g", "content": {"parts": [{"text": word}]}} for word in ("a", "b")]
    assert gemini.terms("/models/g:batchEmbedContents", {"requests": requests}).text == "a b"
    counts = {"input_tokens": 5, "output_tokens": 0}
    assert embeddings.outcome({"usage": {"prompt_tokens": 5}}).counts == counts
    assert gemini.outcome({"usageMetadata": {"promptTokenCount": 5}}).counts == counts
    assert gemini.outcome({"embeddings": []}).counts is None


@every_protocol
def test_an_outcome_has_the_text_without_the_thinking_and_the_tool_calls(protocol):
    outcome = protocol.outcome(REPLIES[protocol])
    assert (outcome.text, outcome.stop) == ("Hello", None)
    assert outcome.tool_calls[0] == ("look", {"city": "Oslo"})
    assert outcome.counts == {"input_tokens": 10, "output_tokens": 5}
    assert outcome.id and outcome.model


@pytest.mark.parametrize(
    ("protocol", "reply", "stop"),
    [
        (CHAT, {"choices": [{"finish_reason": "stop"}, {"finish_reason": "length"}]}, "length"),
        (CHAT, {"choices": [{"finish_reason": "content_filter"}]}, "content_filter"),
        (CHAT, {"choices": [{"finish_reason": "stop", "message": {"refusal": "No"}}]}, "refusal"),
        (RESPONSES, {"incomplete_details": {"reason": "max_output_tokens"}}, "length"),
        (RESPONSES, {"incomplete_details": {"reason": "content_filter"}}, "content_filter"),
        (RESPONSES, {"output": [{"type": "message", "content": [{"type": "refusal"}]}]}, "refusal"),
        (MESSAGES, {"stop_reason": "max_tokens"}, "length"),
        *(
            (MESSAGES, {"stop_reason": reason}, reason)
            for reason in ("refusal", "pause_turn", "model_context_window_exceeded")
        ),
        (GEMINI, {"candidates": [{"finish_reason": "MAX_TOKENS"}]}, "length"),
        (GEMINI, {"candidates": [{"finishReason": "RECITATION"}]}, "RECITATION"),
        (GEMINI, {"candidates": [{"finishReason": 2}]}, "length"),
        (GEMINI, {"candidates": [{"finishReason": 3}]}, "OTHER"),
        (GEMINI, {"candidates": [{"finishReason": "CONTINUATION"}]}, "pause_turn"),
        (MESSAGES, {"stop_reason": "server_timeout"}, "pause_turn"),
        (GEMINI, {"promptFeedback": {"blockReason": "SAFETY"}}, "SAFETY"),
    ],
)
def test_a_reply_that_is_not_whole_says_why(protocol, reply, stop):
    assert protocol.outcome(reply).stop == stop


def test_a_response_that_runs_in_the_background_has_not_stopped():
    assert RESPONSES.outcome({"status": "queued", "background": True}).stop is None


def test_geminis_unspecified_reasons_do_not_end_a_stream():
    event = {"candidates": [{"finishReason": "FINISH_REASON_UNSPECIFIED"}]}
    event["promptFeedback"] = {"blockReason": "BLOCKED_REASON_UNSPECIFIED"}
    stream, parts = read(GEMINI, [event])
    assert (parts, stream.is_complete) == (["opening"], False)


def literals(annotation):
    if isinstance(annotation, str):
        return [annotation]
    return [word for each in get_args(annotation) for word in literals(each)]


def test_only_the_sdks_reasons_for_a_whole_reply_are_taken_for_one():
    bedrock = botocore.session.Session().get_service_model("bedrock-runtime")
    chat = literals(Choice.model_fields["finish_reason"].annotation)
    responses = literals(IncompleteDetails.model_fields["reason"].annotation)
    messages = literals(anthropic.types.beta.BetaStopReason)
    gemini = [each.value for each in genai.types.FinishReason]
    whole = {"stop", "tool_calls", "function_call", "end_turn", "stop_sequence", "tool_use"}
    whole |= {"STOP", "FINISH_REASON_UNSPECIFIED"}
    stops = [
        *((r, CHAT.outcome({"choices": [{"finish_reason": r}]}).stop) for r in chat),
        *((r, RESPONSES.outcome({"incomplete_details": {"reason": r}}).stop) for r in responses),
        *((r, MESSAGES.outcome({"stop_reason": r}).stop) for r in messages),
        *((r, GEMINI.outcome({"candidates": [{"finishReason": r}]}).stop) for r in gemini),
    ]
    for reason in (*chat, *responses, *messages, *gemini, *bedrock.shape_for("StopReason").enum):
        message = AIMessage("", response_metadata={"finish_reason": reason})
        stops.append((reason, stop_reason(message)))
    assert [reason for reason, stop in stops if (stop is None) != (reason in whole)] == []


def test_a_reason_that_langchain_joined_from_two_chunks_is_still_read():
    last = AIMessageChunk("", response_metadata={"finish_reason": "length"})
    assert stop_reason(last + last) == "length"


def test_reasoning_that_is_only_in_the_total_is_output():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    assert CHAT.outcome({"usage": usage}).counts["output_tokens"] == 105


def test_usage_that_is_all_zero_is_no_usage():
    assert CHAT.outcome({"usage": {"prompt_tokens": 0, "completion_tokens": 0}}).counts is None


def test_claudes_input_includes_its_cache_and_a_compaction():
    last = {"input_tokens": 10, "cache_read_input_tokens": 100, "output_tokens": 5}
    iterations = [{"type": "compaction", "input_tokens": 1000, "output_tokens": 50}, last]
    usage = last | {"iterations": iterations, "server_tool_use": {"web_search_requests": 2}}
    assert MESSAGES.outcome({"usage": usage}).counts == {
        "input_tokens": 1110,
        "cache_read_tokens": 100,
        "output_tokens": 55,
        "web_searches": 2,
    }


def test_searches_are_counted_as_each_provider_bills_them():
    calls = [{"type": "web_search_call", "action": {"type": t}} for t in ("search", "open_page")]
    assert RESPONSES.outcome(REPLIES[RESPONSES] | {"output": calls}).counts["web_searches"] == 1
    grounded = {"candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b", "a"]}}]}
    for model, searches in (("gemini-2.5-pro", 1), ("gemini-3.5-flash", 2)):
        reply = REPLIES[GEMINI] | grounded | {"modelVersion": model}
        assert GEMINI.outcome(reply).counts["web_searches"] == searches


@pytest.mark.parametrize(("more", "tokens"), [({}, 10), ({"urlContextMetadata": {"u": 1}}, 5010)])
def test_what_google_search_finds_is_free_but_a_page_is_not(more, tokens):
    grounding = {"webSearchQueries": ["owl"], "imageSearchQueries": ["owl"]}
    reply = {
        "candidates": [{"groundingMetadata": grounding} | more],
        "usageMetadata": {"promptTokenCount": 10, "toolUsePromptTokenCount": 5000},
    }
    counts = GEMINI.outcome(reply).counts
    assert (counts["input_tokens"], counts["web_searches"]) == (tokens, 2)


@every_protocol
def test_a_reply_survives_being_streamed_and_added_up(protocol):
    events = events_of(protocol)
    stream, parts = read(protocol, events)
    assert stream.is_complete
    assert stream.response() == REPLIES[protocol]
    assert parts == sorted(parts, key=["opening", "content", "ending"].index)
    assert events == events_of(protocol), "the caller gets these events, so they must not change"


def test_openais_sdk_rebuilds_a_chat_completion():
    ChatCompletion.model_validate(REPLIES[CHAT])
    TypeAdapter(list[ChatCompletionChunk]).validate_python(events_of(CHAT))
    client = openai.OpenAI(api_key="none", http_client=client_for(CHAT))
    options = {"include_usage": True}
    with client.chat.completions.stream(model="m", messages=HI, stream_options=options) as stream:
        assert contains(stream.get_final_completion().to_dict(), REPLIES[CHAT])


def test_openais_sdk_rebuilds_a_response():
    Response.model_validate(REPLIES[RESPONSES])
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(RESPONSES))
    client = openai.OpenAI(api_key="none", http_client=client_for(RESPONSES))
    with client.responses.stream(model="m", input="hi") as stream:
        so_far = [event.snapshot for event in stream if hasattr(event, "snapshot")]
        assert so_far == ["Hello", '{"city": "Oslo"}']
        assert contains(stream.get_final_response().to_dict(warnings=False), REPLIES[RESPONSES])


def test_anthropics_sdk_rebuilds_a_message():
    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events_of(MESSAGES))
    client = anthropic.Anthropic(api_key="none", http_client=client_for(MESSAGES))
    with client.messages.stream(model="m", messages=HI, max_tokens=9) as stream:
        assert contains(stream.get_final_message().to_dict(), REPLIES[MESSAGES])


def test_googles_sdk_rebuilds_a_reply():
    client = genai.Client(api_key="none", http_options={"httpx_client": client_for(GEMINI)})
    (reply,) = client.models.generate_content_stream(model="m", contents="hi")
    assert contains(reply.model_dump(mode="json", by_alias=True), REPLIES[GEMINI])


@pytest.mark.parametrize(("protocol", "openings"), [(CHAT, 1), (RESPONSES, 3), (MESSAGES, 2)])
def test_a_stream_is_opening_until_it_says_something(protocol, openings):
    stream, parts = read(protocol, events_of(protocol)[: openings + 1])
    assert parts == ["opening"] * openings + ["content"]
    assert not stream.is_complete


def test_usage_that_only_handrail_asked_for_is_hidden():
    body = {"stream": True}
    stream, parts = read(CHAT, events_of(CHAT, CHAT.with_usage(body)), body)
    assert (parts[-1], stream.response()["usage"]) == ("hidden", REPLIES[CHAT]["usage"])
    assert not any("usage" in event for event in events_of(CHAT, body))
    assert CHAT.with_usage({"stream": False}) == {"stream": False}


def test_chat_chunks_add_up_by_choice_and_by_tool_call():
    def more(index, arguments):
        return chunk({"tool_calls": [{"index": index, "function": {"arguments": arguments}}]})

    started = [function(n, "") | {"index": n} for n in (0, 1)]
    events = [
        {"id": "", "choices": []},
        chunk({"role": "assistant", "tool_calls": started}) | {"id": "chat_1"},
        chunk({"role": "assistant", "content": "Hel"}, 1),
        *(more(0, '{"a"'), more(1, "{}"), more(0, ": 1}")),
        chunk({"role": "assistant", "content": "lo"}, 1, finish_reason="stop"),
    ]
    stream, _ = read(CHAT, events, {"n": 2})
    assert not stream.is_complete
    stream.add(chunk({}, finish_reason="tool_calls"))
    first, second = (choice["message"] for choice in stream.response()["choices"])
    assert first["tool_calls"] == [function(0, '{"a": 1}'), function(1, "{}")]
    assert second == {"role": "assistant", "content": "Hello"}
    assert stream.is_complete and stream.response()["id"] == "chat_1"


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_tool_calls_that_a_server_does_not_number_stay_apart(index):
    calls = [function(1, "{}"), function(2, "{}")]
    stream, _ = read(CHAT, [chunk({"tool_calls": [call | index]}) for call in calls])
    assert stream.response()["choices"][0]["message"]["tool_calls"] == calls


def test_a_response_is_built_from_its_items_if_the_last_event_has_none():
    *events, last = events_of(RESPONSES)
    last["response"]["output"] = []
    assert read(RESPONSES, [*events, last])[0].response() == REPLIES[RESPONSES]


def test_geminis_text_is_joined_but_a_signed_part_stays_apart():
    signed = {"text": "", "thoughtSignature": "c2ln"}
    parts = [{"text": "Hm", "thought": True}, {"text": "Hel"}, {"text": "lo"}, signed]
    events = [
        {"candidates": [{"content": {"parts": [part]}, "citationMetadata": {"citations": [n]}}]}
        for n, part in enumerate(parts)
    ]
    (candidate,) = read(GEMINI, events)[0].response()["candidates"]
    assert candidate["content"]["parts"] == [parts[0], {"text": "Hello"}, signed]
    assert candidate["citationMetadata"] == {"citations": [0, 1, 2, 3]}


def test_a_tool_call_that_claude_left_unfinished_is_not_content():
    start, *_, block, delta, stop, ending, _ = events_of(MESSAGES)
    delta["delta"]["partial_json"] = '{"ci'
    reply = read(MESSAGES, [start, block, delta, stop | {"incomplete": True}, ending])[0].response()
    assert reply["content"] == []
    (unfinished,) = anthropic.types.beta.BetaMessage.model_validate(reply).incomplete_content
    assert (unfinished.tool_use_id, unfinished.partial_json) == ("toolu_1", '{"ci')


@pytest.mark.parametrize(
    ("protocol", "count", "failure"),
    [
        (CHAT, 2, {"error": {"code": 502, "message": "m"}}),
        (RESPONSES, 11, {"type": "error", "code": "server_error", "message": "m"}),
        (
            RESPONSES,
            11,
            {"type": "response.failed", "response": {"error": {"code": "server_error"}}},
        ),
        (MESSAGES, 10, {"type": "error", "error": {"type": "overloaded_error"}}),
        (GEMINI, 1, {"error": {"code": 503, "status": "UNAVAILABLE"}}),
    ],
)
def test_an_error_ends_a_stream_and_keeps_what_came_before(protocol, count, failure):
    stream, parts = read(protocol, [*events_of(protocol)[:count], failure])
    assert (parts[-1], stream.is_complete) == ("ending", False)
    error = error_in(stream.response())
    assert (error.remedy, error.may_be_billed) == ("retry", True)
    assert protocol.outcome(stream.response()).text == "Hello"


def damaged(value):
    """Yield copies of some JSON, each with one value missing or of another type."""
    yield from (None, "\ud800", -1.5, [None, []], {"type": {}})
    if isinstance(value, dict):
        for key, item in value.items():
            yield {other: each for other, each in value.items() if other != key}
            yield from (value | {key: odd} for odd in damaged(item))
    elif isinstance(value, list):
        for n, item in enumerate(value):
            yield from ([*value[:n], odd, *value[n + 1 :]] for odd in damaged(item))


@every_protocol
def test_odd_requests_replies_and_events_are_read_without_an_error(protocol):
    path, body = REQUESTS[protocol]
    parts = [{"type": "image", "source": {}}, {"inlineData": {"mimeType": "a", "data": "b"}}]
    body = body | {"tools": [{"type": "t", "environment": {}}], "system": parts, "n": 1}
    for odd in (each for each in damaged(body) if isinstance(each, dict)):
        protocol.count_request(path, odd)
        limited = protocol.terms(path, protocol.with_usage(protocol.with_limit(odd, 20)))
        assert limited.limit == 20 and isinstance(limited.text.encode(), bytes)
    for odd in (each for each in damaged(REPLIES[protocol]) if isinstance(each, dict)):
        assert isinstance(protocol.outcome(odd).text, str) and list(protocol.events({}, odd))
    events = [each for each in events_of(protocol) if "response" not in each]
    for n, event in enumerate(events):
        for odd in (each for each in damaged(event) if isinstance(each, dict)):
            stream, _ = read(protocol, [*events[max(n - 2, 0) : n], odd, *events[n : n + 2]])
            assert isinstance(protocol.outcome(stream.response()).text, str)
