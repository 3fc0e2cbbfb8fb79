"""Tariffs, against the price list's own arithmetic."""

from dataclasses import replace

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot

from handrail import Price
from handrail.calls.prices import FREE, WorstCase, cost_of, tariff_for
from handrail.calls.protocols import PROTOCOLS, Terms

PLAIN = {"input_tokens": 100_000, "output_tokens": 10_000}
MIXED = {
    "input_tokens": 300_000,
    "cache_read_tokens": 50_000,
    "cache_write_tokens": 30_000,
    "cache_write_1h_tokens": 10_000,
    "input_audio_tokens": 7_000,
    "cache_audio_read_tokens": 2_000,
    "output_tokens": 10_000,
    "output_reasoning_tokens": 4_000,
}


def list_price(model, counts, provider=None, **context):
    price = calc_price(Usage(**counts), model, provider_id=provider, price_context=context)
    return pytest.approx(float(price.total_price))


def worst(model, counts, **terms):
    tariff, output = tariff_for(model, None), counts["output_tokens"]
    most = WorstCase(tariff, Terms(model, "", 0, **terms))
    fixed, each = most.within(counts["input_tokens"], output)
    return fixed + each * output


@pytest.mark.parametrize("provider", ["openai", "anthropic", "google", "deepseek", "x-ai"])
def test_every_model_costs_its_list_price(provider):
    seller = get_snapshot().find_provider(None, provider, None)
    models = [model.id for model in seller.models if model.is_match(model.id)]
    short_writes = MIXED | {"cache_write_1h_tokens": 0}
    assert models
    for model in models:
        for counts in (PLAIN, MIXED if provider == "anthropic" else short_writes):
            cost = tariff_for(model, None, provider).cost(counts)
            assert cost == list_price(model, counts, provider), model


@pytest.mark.parametrize(
    ("model", "context"),
    [
        ("gpt-5", {"service_tier": "priority"}),
        ("gpt-5.4", {"service_tier": "flex"}),
        ("claude-opus-5-5", {"speed": "fast"}),
    ],
)
def test_a_tier_changes_the_price(model, context):
    tariff, (tier,) = tariff_for(model, None), context.values()
    assert tariff.cost(MIXED, tier) == list_price(model, MIXED, **context) != tariff.cost(MIXED)


def test_claudes_cache_writes_cost_more_the_longer_they_last():
    def cost(lifetime):
        usage = {"cache_creation_input_tokens": 100_000, "cache_creation": {lifetime: 100_000}}
        counts = PROTOCOLS["messages"].outcome({"usage": usage}).counts
        return tariff_for("claude-sonnet-4-5", None).cost(counts)

    assert (cost("ephemeral_5m_input_tokens"), cost("ephemeral_1h_input_tokens")) == (0.375, 0.6)


def test_openais_cache_writes_for_twelve_hours_cost_two_and_a_half_times_the_input():
    writes = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 1000}}
    usage = {"input_tokens": 1000, "input_tokens_details": writes}
    counts = PROTOCOLS["responses"].outcome({"usage": usage}).counts
    tariff = tariff_for("gpt-6.2-sol", None)
    assert tariff.cost(counts) == tariff.cost({"input_tokens": 2500})


def bill(protocol, model, usage):
    outcome = PROTOCOLS[protocol].outcome({"model": model, "usage": usage})
    return pytest.approx(cost_of(outcome, Terms("", "", 0), lambda name: tariff_for(name, None)))


def test_claudes_long_writes_and_searches_keep_their_price_behind_litellm():
    writes = {"ephemeral_1h_input_tokens": 100_000}
    details = {"cache_write_tokens": 100_000, "cache_creation_token_details": writes}
    usage = {"prompt_tokens": 100_000, "prompt_tokens_details": details}
    usage["server_tool_use"] = {"web_search_requests": 2}
    assert bill("chat_completions", "claude-sonnet-4-5", usage) == 0.6 + 0.02


@pytest.mark.parametrize(("speed", "usd"), [(None, 2.2), ("fast", 4.4)])
def test_claude_costs_a_tenth_more_in_the_united_states_alone(speed, usd):
    usage = {"output_tokens": 100_000, "speed": speed, "inference_geo": "us"}
    assert bill("messages", "claude-opus-5-5", usage) == usd


def test_an_iteration_has_the_price_of_its_own_model():
    own = {"type": "message", "output_tokens": 1000}
    advice = {"type": "advisor_message", "model": "claude-opus-4-6", "output_tokens": 1000}
    usage = {"output_tokens": 1000, "server_tool_use": {"web_search_requests": 1}}
    usage["iterations"] = [own, advice]
    assert bill("messages", "claude-haiku-4-5", usage) == 0.005 + 0.025 + 0.01


def test_short_iterations_do_not_add_up_to_a_long_context():
    usage = {"input_tokens": 120_000, "iterations": [{"input_tokens": 60_000}] * 2}
    assert bill("messages", "claude-haiku-5-5", usage) == 0.012


@pytest.mark.parametrize(
    ("model", "provider", "usd"),
    [
        ("gpt-5.3-codex", "openai", 10),
        ("claude-opus-4-6", "google", 10),
        ("gemini-3.8-flash", None, 14),
    ],
)
def test_a_search_has_a_fee_even_where_the_list_has_none(model, provider, usd):
    assert tariff_for(model, None, provider).cost({"web_searches": 1000}) == pytest.approx(usd)


def test_openais_priority_tier_is_its_fast_tier():
    tariff = tariff_for("gpt-6-astra-healthcare", None)
    assert tariff.cost(PLAIN, "priority") == 2 * tariff.cost(PLAIN)


def test_a_window_that_the_list_rounds_down_is_still_a_bound():
    assert (
        tariff_for("gemini-3.8-flash", None).window >= 1_048_576
        and tariff_for("gpt-5.5", None).window >= 1_050_000
    )
    assert tariff_for("claude-opus-4-6", None).window == 1_000_000


@pytest.mark.parametrize(
    ("traffic", "factor"), [("ON_DEMAND", 1), ("ON_DEMAND_FLEX", 0.5), ("ON_DEMAND_PRIORITY", 1.8)]
)
def test_geminis_thinking_is_priced_as_output_in_its_tier(traffic, factor):
    usage = {"thoughtsTokenCount": 100_000, "trafficType": traffic}
    outcome = PROTOCOLS["generate_content"].outcome({"usageMetadata": usage})
    cost = tariff_for("gemini-3.8-flash", None).cost(outcome.counts, outcome.tier)
    assert cost / factor == list_price("gemini-3.8-flash", {"output_tokens": 100_000})


def test_counts_that_do_not_add_up_still_have_a_price():
    tariff = tariff_for("gpt-5", None)
    odd = {"input_tokens": 10, "cache_read_tokens": 1000, "output_tokens": -5, "novelties": 1}
    assert tariff.cost(odd, "novel") == tariff.cost(odd | {"input_tokens": 1000}) > 0


def test_the_roles_price_wins_and_the_listed_window_stays():
    tariff = tariff_for("gpt-4o", Price(input=1, output=2))
    assert (tariff.cost(MIXED, "priority"), tariff.window) == (0.32, 128_000)
    assert tariff_for("gpt-4o", None).window == 128_000
    assert FREE.cost(MIXED) == 0


@pytest.mark.parametrize("model", [None, "", "my-own-model"])
def test_an_unknown_model_has_no_tariff_and_no_window(model):
    assert tariff_for(model, None, "openai") is None


def test_the_price_is_that_of_the_address_then_the_provider_then_the_maker():
    model, groq = "openai/gpt-oss-120b", "https://api.groq.com/openai/v1/chat/completions"
    at_groq = tariff_for(model, None, "openai", groq).cost(PLAIN)
    assert at_groq == list_price(model, PLAIN, "groq")
    assert at_groq != tariff_for(model, None, "openai", "http://localhost").cost(PLAIN)
    behind_proxy = tariff_for("anthropic/claude-haiku-4-5", None, "openai", "http://localhost")
    assert behind_proxy.cost(PLAIN) == list_price("claude-haiku-4-5", PLAIN)


@pytest.mark.parametrize(
    ("model", "terms", "counts", "tier"),
    [
        ("gpt-5", {}, {}, "priority"),
        ("gpt-5", {"tier": "auto"}, {}, "priority"),
        ("gpt-5", {"tier": "default"}, {}, None),
        ("gpt-5", {"tier": "flex"}, {}, None),
        ("gpt-5.4", {"tier": "default"}, {"input_tokens": 300_000}, None),
        ("gpt-6.2-sol", {"tier": "ultrafast"}, {"cache_write_tokens": 100_000}, "ultrafast"),
        ("claude-sonnet-4-5", {"dearest_input": "input_tokens"}, {}, None),
        ("claude-opus-5-5", {"dearest_input": "input_tokens", "tier": "fast"}, {}, "fast us"),
        (
            "claude-sonnet-4-5",
            {"dearest_input": "cache_write_1h_tokens", "worst_counts": {"web_searches": 5}},
            {"cache_write_tokens": 100_000, "cache_write_1h_tokens": 100_000, "web_searches": 5},
            None,
        ),
    ],
)
def test_the_worst_case_is_the_dearest_bill_that_the_request_allows(model, terms, counts, tier):
    dearest = tariff_for(model, None).cost(PLAIN | counts, tier)
    assert worst(model, PLAIN | counts, **terms) == pytest.approx(dearest)


def test_output_that_is_read_again_can_reach_the_price_of_a_long_input():
    tariff, terms = tariff_for("gpt-5.4", None), Terms("gpt-5.4", "", 0, tier="default")
    plain = WorstCase(tariff, terms)
    with_server_tools = WorstCase(tariff, replace(terms, is_open_ended=True))
    _, with_long_input = plain.within(300_000, 0)
    assert with_server_tools.within(200_000, 1_000)[1] < with_long_input
    assert with_server_tools.within(200_000, 100_000)[1] == with_long_input
    assert plain.within(200_000, 100_000)[1] < with_long_input
