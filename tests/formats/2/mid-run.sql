--
-- PostgreSQL database dump
--

\restrict sample

-- Dumped from database version 18.6
-- Dumped by pg_dump version 18.6

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET transaction_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: handrail_answers; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_answers (
    number bigint NOT NULL,
    run_id text NOT NULL,
    question_id text NOT NULL,
    text text NOT NULL
);


--
-- Name: handrail_answers_number_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.handrail_answers ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.handrail_answers_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handrail_calls; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_calls (
    number bigint NOT NULL,
    run_id text NOT NULL,
    lease_id text NOT NULL,
    base bigint,
    body bytea NOT NULL
);


--
-- Name: handrail_calls_number_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.handrail_calls ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.handrail_calls_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handrail_charges; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_charges (
    number bigint NOT NULL,
    run_id text NOT NULL,
    lease_id text NOT NULL,
    task_id text NOT NULL,
    role text NOT NULL,
    tokens bigint NOT NULL,
    usd double precision NOT NULL,
    basis text NOT NULL,
    note text NOT NULL,
    model text DEFAULT ''::text NOT NULL
);


--
-- Name: handrail_charges_number_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.handrail_charges ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.handrail_charges_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handrail_checkpoints; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_checkpoints (
    number bigint NOT NULL,
    run_id text NOT NULL,
    id text NOT NULL,
    step integer NOT NULL,
    ledger text,
    writes text NOT NULL,
    body text NOT NULL
);


--
-- Name: handrail_checkpoints_number_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.handrail_checkpoints ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.handrail_checkpoints_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handrail_clocks; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_clocks (
    run_id text NOT NULL,
    seconds double precision NOT NULL
);


--
-- Name: handrail_drivers; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_drivers (
    number bigint NOT NULL,
    mark text NOT NULL,
    run_id text NOT NULL,
    pid integer NOT NULL,
    host text NOT NULL,
    since text NOT NULL,
    temp text NOT NULL,
    db text NOT NULL,
    stops integer NOT NULL
);


--
-- Name: handrail_drivers_number_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.handrail_drivers ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.handrail_drivers_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handrail_format; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_format (
    version integer NOT NULL
);


--
-- Name: handrail_orders; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_orders (
    ticket text NOT NULL,
    run_id text NOT NULL,
    lease_id text NOT NULL,
    role text NOT NULL,
    stage text NOT NULL,
    worker text NOT NULL
);


--
-- Name: handrail_parcels; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_parcels (
    number bigint NOT NULL,
    run_id text NOT NULL,
    kind text NOT NULL,
    label text NOT NULL,
    content bytea NOT NULL
);


--
-- Name: handrail_parcels_number_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.handrail_parcels ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.handrail_parcels_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handrail_receipts; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_receipts (
    run_id text NOT NULL,
    lease_id text NOT NULL,
    body text NOT NULL
);


--
-- Name: handrail_reservations; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_reservations (
    number bigint NOT NULL,
    run_id text NOT NULL,
    lease_id text NOT NULL,
    task_id text NOT NULL,
    role text NOT NULL,
    ticket text NOT NULL,
    tokens bigint NOT NULL,
    usd double precision NOT NULL,
    is_stuck boolean DEFAULT false NOT NULL,
    model text DEFAULT ''::text NOT NULL
);


--
-- Name: handrail_reservations_number_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.handrail_reservations ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.handrail_reservations_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handrail_runs; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_runs (
    number bigint NOT NULL,
    run_id text NOT NULL,
    repo text,
    done_at double precision,
    executor text,
    goal text NOT NULL,
    spec text NOT NULL
);


--
-- Name: handrail_runs_number_seq; Type: SEQUENCE; Schema: public; Owner: -
--

ALTER TABLE public.handrail_runs ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.handrail_runs_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: handrail_starts; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.handrail_starts (
    run_id text NOT NULL,
    lease_id text NOT NULL
);


--
-- Data for Name: handrail_answers; Type: TABLE DATA; Schema: public; Owner: -
--



--
-- Data for Name: handrail_calls; Type: TABLE DATA; Schema: public; Owner: -
--



--
-- Data for Name: handrail_charges; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_charges OVERRIDING SYSTEM VALUE VALUES (1, 'article', 'research/1', 'research', 'researcher', 60, 0.01, 'settled', '', '');
INSERT INTO public.handrail_charges OVERRIDING SYSTEM VALUE VALUES (2, 'article', 'research/2', 'research', 'editor', 60, 0.01, 'settled', '', '');
INSERT INTO public.handrail_charges OVERRIDING SYSTEM VALUE VALUES (3, 'article', 'title/1', 'title', 'writer', 60, 0.01, 'settled', '', '');
INSERT INTO public.handrail_charges OVERRIDING SYSTEM VALUE VALUES (4, 'article', 'legal/1', 'legal', 'writer', 60, 0.01, 'settled', '', '');
INSERT INTO public.handrail_charges OVERRIDING SYSTEM VALUE VALUES (5, 'article', 'cover/1', 'cover', 'writer', 60, 0.01, 'settled', '', '');
INSERT INTO public.handrail_charges OVERRIDING SYSTEM VALUE VALUES (6, 'article', 'cover/2', 'cover', 'writer', 60, 0.01, 'settled', '', '');
INSERT INTO public.handrail_charges OVERRIDING SYSTEM VALUE VALUES (7, 'article', 'draft/1', 'draft', 'writer', 60, 0.01, 'settled', '', '');
INSERT INTO public.handrail_charges OVERRIDING SYSTEM VALUE VALUES (8, 'article', 'draft/2', 'draft', 'researcher', 60, 0.01, 'settled', '', '');


--
-- Data for Name: handrail_checkpoints; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (1, 'article', '1f205110-b78b-6078-bfff-6f24d64d35b3', 0, NULL, '{}', '[{"v":4,"ts":"2026-12-31T11:55:16.694812+00:00","id":"1f205110-b78b-6078-bfff-6f24d64d35b3","channel_values":{"__start__":{"goal":{"id":"article","objective":"Write about owls 🦉","constraints":["Be brief"],"tasks":[{"id":"research","role":"researcher","priority":1},{"id":"title","role":"writer","priority":1},{"id":"legal","role":"writer","reviewers":[],"approval":true,"priority":1},{"id":"draft","role":"writer","after":["research"],"rubric":"It has a source"},{"id":"index","role":"writer","reviewers":[]},{"id":"cover","role":"writer"},{"id":"print","role":"writer","after":["cover"]}],"check":"grep Owls"}}},"channel_versions":{"__start__":1},"versions_seen":{"__input__":{}},"updated_channels":["__start__"]},{"source":"input","step":-1}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (2, 'article', '1f205110-b7a7-6802-8000-a34fed8a003f', 0, NULL, '{}', '[{"v":4,"ts":"2026-12-31T11:55:16.706466+00:00","id":"1f205110-b7a7-6802-8000-a34fed8a003f","channel_values":{"goal":{"id":"article","objective":"Write about owls 🦉","constraints":["Be brief"],"tasks":[{"id":"research","role":"researcher","priority":1},{"id":"title","role":"writer","priority":1},{"id":"legal","role":"writer","reviewers":[],"approval":true,"priority":1},{"id":"draft","role":"writer","after":["research"],"rubric":"It has a source"},{"id":"index","role":"writer","reviewers":[]},{"id":"cover","role":"writer"},{"id":"print","role":"writer","after":["cover"]}],"check":"grep Owls"},"branch:to:intake":null},"channel_versions":{"__start__":2,"goal":2,"branch:to:intake":2},"versions_seen":{"__input__":{},"__start__":{"__start__":1}},"updated_channels":["branch:to:intake","goal"]},{"source":"loop","step":0}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (3, 'article', '1f205110-b7c3-6d3b-8001-de83c1c60a68', 0, NULL, '{"surface":{"id":"article","objective":"Write about owls 🦉","constraints":["Be brief"],"check":"grep Owls"},"limits":{"max_children":1,"max_checks":null,"max_steps":null,"max_tokens":600,"max_usd":2.0,"max_seconds":86400,"max_tasks":null,"max_depth":3,"max_attempts":3,"max_handoffs":8,"max_replans":2,"max_task_usd":null,"max_role_steps":{},"max_role_usd":{"polisher":1.0},"turn_seconds":3600,"check_seconds":600,"grace_seconds":5,"min_novelty":0.1},"tasks":{"research":{"task":{"id":"research","role":"researcher","priority":1},"order":0,"path":2.0,"dependants":["draft"]},"title":{"task":{"id":"title","role":"writer","priority":1},"order":1,"path":1.0},"legal":{"task":{"id":"legal","role":"writer","reviewers":[],"approval":true,"priority":1},"order":2,"path":1.0},"draft":{"task":{"id":"draft","role":"writer","after":["research"],"rubric":"It has a source"},"order":3,"path":1.0},"index":{"task":{"id":"index","role":"writer","reviewers":[]},"order":4,"path":1.0},"cover":{"task":{"id":"cover","role":"writer"},"order":5,"path":2.0,"dependants":["print"]},"print":{"task":{"id":"print","role":"writer","after":["cover"]},"order":6,"path":1.0},"(goal)":{"task":{"id":"(goal)","brief":"Write about owls 🦉","role":"lead","check":"grep Owls","reviewers":[]},"order":7,"path":0.0,"depth":0}},"frontier":{"research":{},"title":{},"legal":{},"draft":{},"index":{},"cover":{},"print":{},"(goal)":{}},"arrivals":[],"queue":{},"leases":{},"seen":{},"shared":{},"mail":{},"questions":{},"tallies":{}}', '[{"v":4,"ts":"2026-12-31T11:55:16.718074+00:00","id":"1f205110-b7c3-6d3b-8001-de83c1c60a68","channel_values":{"default_steps":224,"phase":"opening","branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":3,"surface":3,"limits":3,"default_steps":3,"tasks":3,"frontier":3,"arrivals":3,"ledger":3,"queue":3,"leases":3,"seen":3,"shared":3,"mail":3,"questions":3,"tallies":3,"branch:to:collect":3},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2}},"updated_channels":["arrivals","branch:to:collect","default_steps","frontier","leases","ledger","limits","mail","phase","questions","queue","seen","shared","surface","tallies","tasks"]},{"source":"loop","step":1}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (4, 'article', '1f205110-b811-6181-8002-6f37f00c67d8', 0, NULL, '{"arrivals":[{"kind":"opened","seconds":0.002,"run_id":"article","opened_at":1798718116,"caps":{"max_tokens":600,"max_usd":2.0,"max_seconds":86400.0,"max_task_usd":null,"max_role_usd":{"polisher":1.0},"turn_seconds":3600.0,"check_seconds":600.0},"roles":{"lead":{"lane":"orchestrator"},"researcher":{},"writer":{},"polisher":{"hints":["polished"]},"editor":{"lane":"reviewer","instructions":"Be fair"}},"contract":{"max_children":1,"coordinator":"lead"}}],"limits":{}}', '[{"v":4,"ts":"2026-12-31T11:55:16.749712+00:00","id":"1f205110-b811-6181-8002-6f37f00c67d8","channel_values":{"spend":{"seconds":0.002},"default_steps":224,"head":"","phase":"running","branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":3,"tasks":3,"frontier":3,"arrivals":4,"ledger":3,"queue":3,"leases":3,"seen":3,"shared":3,"mail":3,"questions":3,"tallies":3,"branch:to:collect":4,"head":4,"spend":4,"branch:to:orchestrator":4},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":3}},"updated_channels":["arrivals","branch:to:orchestrator","head","limits","phase","spend"]},{"source":"loop","step":2}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (5, 'article', '1f205110-b838-6188-8003-d08bda175a4b', 0, '[{"step":0,"kind":"opened","code":"started","data":{"goal":"article","tasks":7},"reason":"goal article, 7 tasks"},{"step":0,"kind":"assigned","task_id":"research","role":"researcher","code":"work","data":{"attempt":1},"reason":"work, attempt 1"}]', '{"leases":{"research/1":{"id":"research/1","stage":"work","task_id":"research","role":"researcher","takes_lane":true,"since":1}},"tallies":{"researcher":{"steps":1}},"frontier":{"draft":{"waits":1},"print":{"waits":1},"research":{"role":"researcher","leases":1,"owns":true}},"queue":{"add":[[3,-1,-1.0,1,"title"],[3,-1,-1.0,2,"legal"],[3,0,-1.0,4,"index"],[3,0,-2.0,5,"cover"]]}}', '[{"v":4,"ts":"2026-12-31T11:55:16.765691+00:00","id":"1f205110-b838-6188-8003-d08bda175a4b","channel_values":{"spend":{"seconds":0.002,"steps":1},"default_steps":224,"head":"","phase":"running","branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":5,"arrivals":4,"ledger":5,"queue":5,"leases":5,"seen":3,"shared":3,"mail":3,"questions":3,"tallies":5,"branch:to:collect":5,"head":4,"spend":5,"branch:to:orchestrator":5},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":3},"orchestrator":{"branch:to:orchestrator":4}},"updated_channels":["branch:to:collect","default_steps","frontier","leases","ledger","queue","spend","tallies"]},{"source":"loop","step":3}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (6, 'article', '1f205110-b894-623f-8004-58852f0070f7', 1, '[{"step":1,"kind":"charged","task_id":"research","role":"researcher","code":"settled","reason":"60 tokens, $0.01 (settled)","usage":{"tokens":60,"usd":0.01}}]', '{"arrivals":[{"kind":"receipt","seconds":0.06,"began":0.033,"charges":[{"number":1,"task_id":"research","role":"researcher","usage":{"tokens":60,"usd":0.01}}],"lease_id":"research/1","task_id":"research","role":"researcher","returned":{"kind":"done","output":{"hunts":"at night"},"shared":{"facts":["Read for research"]}},"needed":{"max_tokens":100.0,"max_usd":0.02,"max_task_usd":0.02,"max_role_usd":0.02}}],"tallies":{"researcher":{"steps":1,"spent":{"tokens":60,"usd":0.01},"charges":1}},"frontier":{"research":{"spent":{"tokens":60,"usd":0.01}}}}', '[{"v":4,"ts":"2026-12-31T11:55:16.803381+00:00","id":"1f205110-b894-623f-8004-58852f0070f7","channel_values":{"spend":{"seconds":0.06,"steps":1,"tokens":60,"usd":0.01},"default_steps":224,"last_charge":1,"step":1,"head":"","phase":"running","branch:to:worker":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":6,"arrivals":6,"ledger":6,"queue":5,"leases":5,"seen":3,"shared":3,"mail":3,"questions":3,"tallies":6,"branch:to:collect":6,"head":4,"spend":6,"branch:to:orchestrator":5,"step":6,"last_charge":6,"branch:to:worker":6},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":5},"orchestrator":{"branch:to:orchestrator":4}},"updated_channels":["arrivals","branch:to:worker","frontier","last_charge","ledger","spend","step","tallies"]},{"source":"loop","step":4}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (7, 'article', '1f205110-b8b9-6c71-8005-60d801dc280b', 1, '[{"step":1,"kind":"returned","task_id":"research","role":"researcher","code":"done","reason":"done"}]', '{"frontier":{"research":{"work":1,"since":1,"output":1}}}', '[{"v":4,"ts":"2026-12-31T11:55:16.818814+00:00","id":"1f205110-b8b9-6c71-8005-60d801dc280b","channel_values":{"spend":{"seconds":0.06,"steps":1,"tokens":60,"usd":0.01},"default_steps":224,"last_charge":1,"step":1,"head":"","phase":"running","branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":7,"arrivals":6,"ledger":7,"queue":5,"leases":5,"seen":3,"shared":3,"mail":3,"questions":3,"tallies":6,"branch:to:collect":6,"head":4,"spend":6,"branch:to:orchestrator":7,"step":6,"last_charge":6,"branch:to:worker":7},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":5},"orchestrator":{"branch:to:orchestrator":4},"worker":{"branch:to:worker":6}},"updated_channels":["branch:to:orchestrator","frontier","ledger"]},{"source":"loop","step":5}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (8, 'article', '1f205110-b8c2-6144-8006-38d0237e700b', 1, '[{"step":1,"kind":"handed_off","task_id":"research","role":"researcher","code":"to_review","data":{"to":["editor"]},"reason":"to editor for review"},{"step":1,"kind":"assigned","task_id":"research","role":"editor","code":"review","data":{"attempt":1},"reason":"review, attempt 1"}]', '{"leases":{"research/1":null,"research/2":{"id":"research/2","stage":"review","task_id":"research","role":"editor","takes_lane":true,"since":2}},"tallies":{"editor":{"steps":1}},"frontier":{"research":{"reviewers":["editor"],"stage":"review","leases":2}}}', '[{"v":4,"ts":"2026-12-31T11:55:16.822219+00:00","id":"1f205110-b8c2-6144-8006-38d0237e700b","channel_values":{"spend":{"seconds":0.06,"steps":2,"tokens":60,"usd":0.01},"default_steps":224,"last_charge":1,"step":1,"head":"","phase":"running","branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":8,"arrivals":6,"ledger":8,"queue":5,"leases":8,"seen":3,"shared":3,"mail":3,"questions":3,"tallies":8,"branch:to:collect":8,"head":4,"spend":8,"branch:to:orchestrator":8,"step":6,"last_charge":6,"branch:to:worker":7},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":5},"orchestrator":{"branch:to:orchestrator":7},"worker":{"branch:to:worker":6}},"updated_channels":["branch:to:collect","frontier","leases","ledger","spend","tallies"]},{"source":"loop","step":6}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (9, 'article', '1f205110-b926-6a5e-8007-344dccd5914b', 2, '[{"step":2,"kind":"charged","task_id":"research","role":"editor","code":"settled","reason":"60 tokens, $0.01 (settled)","usage":{"tokens":60,"usd":0.01}}]', '{"arrivals":[{"kind":"receipt","seconds":0.119,"began":0.094,"charges":[{"number":2,"task_id":"research","role":"editor","usage":{"tokens":60,"usd":0.01}}],"lease_id":"research/2","task_id":"research","role":"editor","stage":"review","returned":{"kind":"verdict","approved":true},"needed":{"max_tokens":160.0,"max_usd":0.03,"max_task_usd":0.03,"max_role_usd":0.02}}],"tallies":{"editor":{"steps":1,"spent":{"tokens":60,"usd":0.01},"charges":1}},"frontier":{"research":{"spent":{"tokens":120,"usd":0.02}}}}', '[{"v":4,"ts":"2026-12-31T11:55:16.863411+00:00","id":"1f205110-b926-6a5e-8007-344dccd5914b","channel_values":{"spend":{"seconds":0.119,"steps":2,"tokens":120,"usd":0.02},"default_steps":224,"last_charge":2,"step":2,"head":"","phase":"running","branch:to:reviewer":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":9,"arrivals":9,"ledger":9,"queue":5,"leases":8,"seen":3,"shared":3,"mail":3,"questions":3,"tallies":9,"branch:to:collect":9,"head":4,"spend":9,"branch:to:orchestrator":8,"step":9,"last_charge":9,"branch:to:worker":7,"branch:to:reviewer":9},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":8},"orchestrator":{"branch:to:orchestrator":7},"worker":{"branch:to:worker":6}},"updated_channels":["arrivals","branch:to:reviewer","frontier","last_charge","ledger","spend","step","tallies"]},{"source":"loop","step":7}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (10, 'article', '1f205110-b938-6f11-8008-729f6fc6224c', 2, '[{"step":2,"kind":"returned","task_id":"research","role":"editor","code":"verdict","reason":"approved"}]', '{}', '[{"v":4,"ts":"2026-12-31T11:55:16.870891+00:00","id":"1f205110-b938-6f11-8008-729f6fc6224c","channel_values":{"spend":{"seconds":0.119,"steps":2,"tokens":120,"usd":0.02},"default_steps":224,"last_charge":2,"step":2,"head":"","phase":"running","branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":9,"arrivals":9,"ledger":10,"queue":5,"leases":8,"seen":3,"shared":3,"mail":3,"questions":3,"tallies":9,"branch:to:collect":9,"head":4,"spend":9,"branch:to:orchestrator":10,"step":9,"last_charge":9,"branch:to:worker":7,"branch:to:reviewer":10},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":8},"orchestrator":{"branch:to:orchestrator":7},"worker":{"branch:to:worker":6},"reviewer":{"branch:to:reviewer":9}},"updated_channels":["branch:to:orchestrator","ledger"]},{"source":"loop","step":8}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (11, 'article', '1f205110-b94e-626a-8009-45e65c325e51', 2, '[{"step":2,"kind":"approved","task_id":"research","role":"editor","code":"by_reviewer","reason":"no findings"},{"step":2,"kind":"accepted","task_id":"research","role":"researcher","code":"passed","reason":"it passed every gate"},{"step":2,"kind":"assigned","task_id":"title","role":"writer","code":"work","data":{"attempt":1},"reason":"work, attempt 1"}]', '{"leases":{"research/2":null,"title/1":{"id":"title/1","stage":"work","task_id":"title","role":"writer","takes_lane":true,"since":3}},"shared":{"1":{"task_id":"research","order":0,"admitted":2,"values":{"facts":["Read for research"]}}},"tallies":{"writer":{"steps":1}},"frontier":{"research":{"reviewers":[],"status":"accepted","owns":false},"draft":{"waits":0},"title":{"role":"writer","leases":1,"owns":true}},"queue":{"add":[[3,0,-1.0,3,"draft"]],"drop":[[3,-1,-1.0,1,"title"]]}}', '[{"v":4,"ts":"2026-12-31T11:55:16.879585+00:00","id":"1f205110-b94e-626a-8009-45e65c325e51","channel_values":{"spend":{"seconds":0.119,"steps":3,"tokens":120,"usd":0.02},"default_steps":224,"last_charge":2,"step":2,"closed":1,"head":"","phase":"running","branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":11,"arrivals":9,"ledger":11,"queue":11,"leases":11,"seen":3,"shared":11,"mail":3,"questions":3,"tallies":11,"branch:to:collect":11,"head":4,"spend":11,"branch:to:orchestrator":11,"step":9,"last_charge":9,"branch:to:worker":7,"branch:to:reviewer":10,"closed":11},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":8},"orchestrator":{"branch:to:orchestrator":10},"worker":{"branch:to:worker":6},"reviewer":{"branch:to:reviewer":9}},"updated_channels":["branch:to:collect","closed","frontier","leases","ledger","queue","shared","spend","tallies"]},{"source":"loop","step":9}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (12, 'article', '1f205110-b9a9-65a6-800a-77180eb94121', 3, '[{"step":3,"kind":"charged","task_id":"title","role":"writer","code":"settled","reason":"60 tokens, $0.01 (settled)","usage":{"tokens":60,"usd":0.01}}]', '{"arrivals":[{"kind":"receipt","seconds":0.174,"began":0.149,"charges":[{"number":3,"task_id":"title","role":"writer","usage":{"tokens":60,"usd":0.01}}],"lease_id":"title/1","task_id":"title","role":"writer","returned":{"kind":"ask","question":"Which title?"},"needed":{"max_tokens":220.0,"max_usd":0.04,"max_task_usd":0.02,"max_role_usd":0.02}}],"tallies":{"writer":{"steps":1,"spent":{"tokens":60,"usd":0.01},"charges":1}},"frontier":{"title":{"spent":{"tokens":60,"usd":0.01}}}}', '[{"v":4,"ts":"2026-12-31T11:55:16.916944+00:00","id":"1f205110-b9a9-65a6-800a-77180eb94121","channel_values":{"spend":{"seconds":0.174,"steps":3,"tokens":180,"usd":0.03},"default_steps":224,"last_charge":3,"step":3,"closed":1,"head":"","phase":"running","branch:to:worker":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":12,"arrivals":12,"ledger":12,"queue":11,"leases":11,"seen":3,"shared":11,"mail":3,"questions":3,"tallies":12,"branch:to:collect":12,"head":4,"spend":12,"branch:to:orchestrator":11,"step":12,"last_charge":12,"branch:to:worker":12,"branch:to:reviewer":10,"closed":11},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":11},"orchestrator":{"branch:to:orchestrator":10},"worker":{"branch:to:worker":6},"reviewer":{"branch:to:reviewer":9}},"updated_channels":["arrivals","branch:to:worker","frontier","last_charge","ledger","spend","step","tallies"]},{"source":"loop","step":10}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (13, 'article', '1f205110-b9b4-6845-800b-74e29601ce0b', 3, '[{"step":3,"kind":"returned","task_id":"title","role":"writer","code":"ask","reason":"a question"}]', '{}', '[{"v":4,"ts":"2026-12-31T11:55:16.921513+00:00","id":"1f205110-b9b4-6845-800b-74e29601ce0b","channel_values":{"spend":{"seconds":0.174,"steps":3,"tokens":180,"usd":0.03},"default_steps":224,"last_charge":3,"step":3,"closed":1,"head":"","phase":"running","branch:to:park":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":12,"arrivals":12,"ledger":13,"queue":11,"leases":11,"seen":3,"shared":11,"mail":3,"questions":3,"tallies":12,"branch:to:collect":12,"head":4,"spend":12,"branch:to:orchestrator":11,"step":12,"last_charge":12,"branch:to:worker":13,"branch:to:reviewer":10,"closed":11,"branch:to:park":13},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":11},"orchestrator":{"branch:to:orchestrator":10},"worker":{"branch:to:worker":12},"reviewer":{"branch:to:reviewer":9}},"updated_channels":["branch:to:park","ledger"]},{"source":"loop","step":11}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (14, 'article', '1f205110-b9c8-6c0b-800c-9e9d3be2d1da', 3, '[{"step":3,"kind":"asked","task_id":"title","role":"writer","code":"question","data":{"id":"title/1"},"reason":"[title/1] Which title?"}]', '{"leases":{"title/1":null},"questions":{"title/1":{"id":"title/1","task_id":"title","text":"Which title?"}},"frontier":{"title":{"status":"waiting"}}}', '[{"v":4,"ts":"2026-12-31T11:55:16.929797+00:00","id":"1f205110-b9c8-6c0b-800c-9e9d3be2d1da","channel_values":{"spend":{"seconds":0.174,"steps":3,"tokens":180,"usd":0.03},"default_steps":224,"last_charge":3,"step":3,"closed":1,"head":"","phase":"running","branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":14,"arrivals":12,"ledger":14,"queue":11,"leases":14,"seen":3,"shared":11,"mail":3,"questions":14,"tallies":12,"branch:to:collect":12,"head":4,"spend":12,"branch:to:orchestrator":14,"step":12,"last_charge":12,"branch:to:worker":13,"branch:to:reviewer":10,"closed":11,"branch:to:park":14},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":11},"orchestrator":{"branch:to:orchestrator":10},"worker":{"branch:to:worker":12},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13}},"updated_channels":["branch:to:orchestrator","frontier","leases","ledger","questions"]},{"source":"loop","step":12}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (15, 'article', '1f205110-b9d9-66db-800d-1f17a5c1cc75', 3, '[{"step":3,"kind":"assigned","task_id":"legal","role":"writer","code":"work","data":{"attempt":1},"reason":"work, attempt 1"}]', '{"leases":{"legal/1":{"id":"legal/1","stage":"work","task_id":"legal","role":"writer","takes_lane":true,"since":4}},"tallies":{"writer":{"steps":2,"spent":{"tokens":60,"usd":0.01},"charges":1}},"frontier":{"legal":{"role":"writer","leases":1,"owns":true}},"queue":{"drop":[[3,-1,-1.0,2,"legal"]]}}', '[{"v":4,"ts":"2026-12-31T11:55:16.936638+00:00","id":"1f205110-b9d9-66db-800d-1f17a5c1cc75","channel_values":{"spend":{"seconds":0.174,"steps":4,"tokens":180,"usd":0.03},"default_steps":224,"last_charge":3,"step":3,"closed":1,"head":"","phase":"running","branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":15,"arrivals":12,"ledger":15,"queue":15,"leases":15,"seen":3,"shared":11,"mail":3,"questions":14,"tallies":15,"branch:to:collect":15,"head":4,"spend":15,"branch:to:orchestrator":15,"step":12,"last_charge":12,"branch:to:worker":13,"branch:to:reviewer":10,"closed":11,"branch:to:park":14},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":11},"orchestrator":{"branch:to:orchestrator":14},"worker":{"branch:to:worker":12},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13}},"updated_channels":["branch:to:collect","frontier","leases","ledger","queue","spend","tallies"]},{"source":"loop","step":13}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (16, 'article', '1f205110-ba3b-6600-800e-a5d6d314b551', 4, '[{"step":4,"kind":"charged","task_id":"legal","role":"writer","code":"settled","reason":"60 tokens, $0.01 (settled)","usage":{"tokens":60,"usd":0.01}}]', '{"arrivals":[{"kind":"receipt","seconds":0.234,"began":0.204,"charges":[{"number":4,"task_id":"legal","role":"writer","usage":{"tokens":60,"usd":0.01}}],"lease_id":"legal/1","task_id":"legal","role":"writer","returned":{"kind":"done","output":"The legal"},"needed":{"max_tokens":280.0,"max_usd":0.05,"max_task_usd":0.02,"max_role_usd":0.03}}],"tallies":{"writer":{"steps":2,"spent":{"tokens":120,"usd":0.02},"charges":2}},"frontier":{"legal":{"spent":{"tokens":60,"usd":0.01}}}}', '[{"v":4,"ts":"2026-12-31T11:55:16.976748+00:00","id":"1f205110-ba3b-6600-800e-a5d6d314b551","channel_values":{"spend":{"seconds":0.234,"steps":4,"tokens":240,"usd":0.04},"default_steps":224,"last_charge":4,"step":4,"closed":1,"head":"","phase":"running","branch:to:worker":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":16,"arrivals":16,"ledger":16,"queue":15,"leases":15,"seen":3,"shared":11,"mail":3,"questions":14,"tallies":16,"branch:to:collect":16,"head":4,"spend":16,"branch:to:orchestrator":15,"step":16,"last_charge":16,"branch:to:worker":16,"branch:to:reviewer":10,"closed":11,"branch:to:park":14},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":15},"orchestrator":{"branch:to:orchestrator":14},"worker":{"branch:to:worker":12},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13}},"updated_channels":["arrivals","branch:to:worker","frontier","last_charge","ledger","spend","step","tallies"]},{"source":"loop","step":14}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (17, 'article', '1f205110-ba5b-66b6-800f-2ed4fc24a255', 4, '[{"step":4,"kind":"returned","task_id":"legal","role":"writer","code":"done","reason":"done"}]', '{"frontier":{"legal":{"work":4,"since":4,"output":4}}}', '[{"v":4,"ts":"2026-12-31T11:55:16.989870+00:00","id":"1f205110-ba5b-66b6-800f-2ed4fc24a255","channel_values":{"spend":{"seconds":0.234,"steps":4,"tokens":240,"usd":0.04},"default_steps":224,"last_charge":4,"step":4,"closed":1,"head":"","phase":"running","branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":17,"arrivals":16,"ledger":17,"queue":15,"leases":15,"seen":3,"shared":11,"mail":3,"questions":14,"tallies":16,"branch:to:collect":16,"head":4,"spend":16,"branch:to:orchestrator":17,"step":16,"last_charge":16,"branch:to:worker":17,"branch:to:reviewer":10,"closed":11,"branch:to:park":14},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":15},"orchestrator":{"branch:to:orchestrator":14},"worker":{"branch:to:worker":16},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13}},"updated_channels":["branch:to:orchestrator","frontier","ledger"]},{"source":"loop","step":15}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (18, 'article', '1f205110-ba69-6816-8010-5454b58f4228', 4, '[{"step":4,"kind":"asked","task_id":"legal","code":"approval","data":{"id":"legal/1"},"reason":"[legal/1] Task ''legal'' needs your approval. Answer \"yes\", or say what must change."},{"step":4,"kind":"assigned","task_id":"cover","role":"writer","code":"work","data":{"attempt":1},"reason":"work, attempt 1"}]', '{"leases":{"legal/1":null,"cover/1":{"id":"cover/1","stage":"work","task_id":"cover","role":"writer","takes_lane":true,"since":5}},"questions":{"legal/1":{"id":"legal/1","task_id":"legal","text":"Task ''legal'' needs your approval. Answer \"yes\", or say what must change.","is_approval":true}},"tallies":{"writer":{"steps":3,"spent":{"tokens":120,"usd":0.02},"charges":2}},"frontier":{"legal":{"status":"waiting","stage":"land"},"cover":{"role":"writer","leases":1,"owns":true}},"queue":{"drop":[[3,0,-2.0,5,"cover"]]}}', '[{"v":4,"ts":"2026-12-31T11:55:16.995648+00:00","id":"1f205110-ba69-6816-8010-5454b58f4228","channel_values":{"spend":{"seconds":0.234,"steps":5,"tokens":240,"usd":0.04},"default_steps":224,"last_charge":4,"step":4,"closed":1,"head":"","phase":"running","branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":18,"arrivals":16,"ledger":18,"queue":18,"leases":18,"seen":3,"shared":11,"mail":3,"questions":18,"tallies":18,"branch:to:collect":18,"head":4,"spend":18,"branch:to:orchestrator":18,"step":16,"last_charge":16,"branch:to:worker":17,"branch:to:reviewer":10,"closed":11,"branch:to:park":14},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":15},"orchestrator":{"branch:to:orchestrator":17},"worker":{"branch:to:worker":16},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13}},"updated_channels":["branch:to:collect","frontier","leases","ledger","questions","queue","spend","tallies"]},{"source":"loop","step":16}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (19, 'article', '1f205110-bac0-64a9-8011-273d68afdad2', 5, '[{"step":5,"kind":"charged","task_id":"cover","role":"writer","code":"settled","reason":"60 tokens, $0.01 (settled)","usage":{"tokens":60,"usd":0.01}}]', '{"arrivals":[{"kind":"receipt","seconds":0.29,"began":0.266,"charges":[{"number":5,"task_id":"cover","role":"writer","usage":{"tokens":60,"usd":0.01}}],"lease_id":"cover/1","task_id":"cover","role":"writer","returned":{"kind":"done","output":"TODO"},"needed":{"max_tokens":340.0,"max_usd":0.06,"max_task_usd":0.02,"max_role_usd":0.04}}],"tallies":{"writer":{"steps":3,"spent":{"tokens":180,"usd":0.03},"charges":3}},"frontier":{"cover":{"spent":{"tokens":60,"usd":0.01}}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.031190+00:00","id":"1f205110-bac0-64a9-8011-273d68afdad2","channel_values":{"spend":{"seconds":0.29,"steps":5,"tokens":300,"usd":0.05},"default_steps":224,"last_charge":5,"step":5,"closed":1,"head":"","phase":"running","branch:to:worker":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":19,"arrivals":19,"ledger":19,"queue":18,"leases":18,"seen":3,"shared":11,"mail":3,"questions":18,"tallies":19,"branch:to:collect":19,"head":4,"spend":19,"branch:to:orchestrator":18,"step":19,"last_charge":19,"branch:to:worker":19,"branch:to:reviewer":10,"closed":11,"branch:to:park":14},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":18},"orchestrator":{"branch:to:orchestrator":17},"worker":{"branch:to:worker":16},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13}},"updated_channels":["arrivals","branch:to:worker","frontier","last_charge","ledger","spend","step","tallies"]},{"source":"loop","step":17}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (20, 'article', '1f205110-bacf-6d2a-8012-20538be04c5b', 5, '[{"step":5,"kind":"returned","task_id":"cover","role":"writer","code":"done","reason":"done"}]', '{"frontier":{"cover":{"work":5,"since":5,"output":5}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.037553+00:00","id":"1f205110-bacf-6d2a-8012-20538be04c5b","channel_values":{"spend":{"seconds":0.29,"steps":5,"tokens":300,"usd":0.05},"default_steps":224,"last_charge":5,"step":5,"closed":1,"head":"","phase":"running","__pregel_tasks":[["send_back",{"task_id":"cover","lease_id":"cover/1","entry":{"step":5,"kind":"refused","task_id":"cover","role":"writer","code":"gate","reason":"Fill it in","gate":"handoff"},"progress":{"attempt":2,"feedback":["Fill it in"]},"seen":{"cccd3fc67c403f99f42ad60a":5}}]]},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":20,"arrivals":19,"ledger":20,"queue":18,"leases":18,"seen":3,"shared":11,"mail":3,"questions":18,"tallies":19,"branch:to:collect":19,"head":4,"spend":19,"branch:to:orchestrator":18,"step":19,"last_charge":19,"branch:to:worker":20,"branch:to:reviewer":10,"closed":11,"branch:to:park":14,"__pregel_tasks":20},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":18},"orchestrator":{"branch:to:orchestrator":17},"worker":{"branch:to:worker":19},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13}},"updated_channels":["__pregel_tasks","frontier","ledger"]},{"source":"loop","step":18}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (21, 'article', '1f205110-bad9-64e3-8013-ffb7695ecfb2', 5, '[{"step":5,"kind":"refused","task_id":"cover","role":"writer","code":"gate","reason":"Fill it in","gate":"handoff"}]', '{"leases":{"cover/1":null},"frontier":{"cover":{"attempt":2,"feedback":["Fill it in"]}},"seen":{"cccd3fc67c403f99f42ad60a":5}}', '[{"v":4,"ts":"2026-12-31T11:55:17.041440+00:00","id":"1f205110-bad9-64e3-8013-ffb7695ecfb2","channel_values":{"spend":{"seconds":0.29,"steps":5,"tokens":300,"usd":0.05},"default_steps":224,"last_charge":5,"step":5,"closed":1,"head":"","phase":"running","__pregel_tasks":[],"branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":21,"arrivals":19,"ledger":21,"queue":18,"leases":21,"seen":21,"shared":11,"mail":3,"questions":18,"tallies":19,"branch:to:collect":19,"head":4,"spend":19,"branch:to:orchestrator":21,"step":19,"last_charge":19,"branch:to:worker":20,"branch:to:reviewer":10,"closed":11,"branch:to:park":14,"__pregel_tasks":21},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":18},"orchestrator":{"branch:to:orchestrator":17},"worker":{"branch:to:worker":19},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["branch:to:orchestrator","frontier","leases","ledger","seen"]},{"source":"loop","step":19}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (22, 'article', '1f205110-baea-6e7e-8014-759ac1320c72', 5, '[{"step":5,"kind":"assigned","task_id":"cover","role":"writer","code":"work","data":{"attempt":2},"reason":"work, attempt 2"}]', '{"leases":{"cover/2":{"id":"cover/2","stage":"work","task_id":"cover","role":"writer","takes_lane":true,"since":6}},"tallies":{"writer":{"steps":4,"spent":{"tokens":180,"usd":0.03},"charges":3}},"frontier":{"cover":{"leases":2}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.048653+00:00","id":"1f205110-baea-6e7e-8014-759ac1320c72","channel_values":{"spend":{"seconds":0.29,"steps":6,"tokens":300,"usd":0.05},"default_steps":224,"last_charge":5,"step":5,"closed":1,"head":"","phase":"running","__pregel_tasks":[],"branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":22,"arrivals":19,"ledger":22,"queue":18,"leases":22,"seen":21,"shared":11,"mail":3,"questions":18,"tallies":22,"branch:to:collect":22,"head":4,"spend":22,"branch:to:orchestrator":22,"step":19,"last_charge":19,"branch:to:worker":20,"branch:to:reviewer":10,"closed":11,"branch:to:park":14,"__pregel_tasks":21},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":18},"orchestrator":{"branch:to:orchestrator":21},"worker":{"branch:to:worker":19},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["branch:to:collect","frontier","leases","ledger","spend","tallies"]},{"source":"loop","step":20}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (23, 'article', '1f205110-bb35-6df2-8015-205ec7bed875', 6, '[{"step":6,"kind":"charged","task_id":"cover","role":"writer","code":"settled","reason":"60 tokens, $0.01 (settled)","usage":{"tokens":60,"usd":0.01}}]', '{"arrivals":[{"kind":"receipt","seconds":0.336,"began":0.319,"charges":[{"number":6,"task_id":"cover","role":"writer","usage":{"tokens":60,"usd":0.01}}],"lease_id":"cover/2","task_id":"cover","role":"writer","returned":{"kind":"done","output":"TODO"},"needed":{"max_tokens":400.0,"max_usd":0.07,"max_task_usd":0.03,"max_role_usd":0.05}}],"tallies":{"writer":{"steps":4,"spent":{"tokens":240,"usd":0.04},"charges":4}},"frontier":{"cover":{"spent":{"tokens":120,"usd":0.02}}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.079356+00:00","id":"1f205110-bb35-6df2-8015-205ec7bed875","channel_values":{"spend":{"seconds":0.336,"steps":6,"tokens":360,"usd":0.06},"default_steps":224,"last_charge":6,"step":6,"closed":1,"head":"","phase":"running","__pregel_tasks":[],"branch:to:worker":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":23,"arrivals":23,"ledger":23,"queue":18,"leases":22,"seen":21,"shared":11,"mail":3,"questions":18,"tallies":23,"branch:to:collect":23,"head":4,"spend":23,"branch:to:orchestrator":22,"step":23,"last_charge":23,"branch:to:worker":23,"branch:to:reviewer":10,"closed":11,"branch:to:park":14,"__pregel_tasks":21},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":22},"orchestrator":{"branch:to:orchestrator":21},"worker":{"branch:to:worker":19},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["arrivals","branch:to:worker","frontier","last_charge","ledger","spend","step","tallies"]},{"source":"loop","step":21}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (24, 'article', '1f205110-bb45-627f-8016-dceddf7423be', 6, '[{"step":6,"kind":"returned","task_id":"cover","role":"writer","code":"done","reason":"done"}]', '{"frontier":{"cover":{"work":6,"since":6,"output":6}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.085612+00:00","id":"1f205110-bb45-627f-8016-dceddf7423be","channel_values":{"spend":{"seconds":0.336,"steps":6,"tokens":360,"usd":0.06},"default_steps":224,"last_charge":6,"step":6,"closed":1,"head":"","phase":"running","__pregel_tasks":[["send_back",{"task_id":"cover","lease_id":"cover/2","entry":{"step":6,"kind":"refused","task_id":"cover","role":"writer","code":"gate","reason":"Fill it in","gate":"handoff"},"progress":{"attempt":3,"reason":"repeat","failure":"the same work was refused twice"},"seen":{"cccd3fc67c403f99f42ad60a":6}}]]},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":24,"arrivals":23,"ledger":24,"queue":18,"leases":22,"seen":21,"shared":11,"mail":3,"questions":18,"tallies":23,"branch:to:collect":23,"head":4,"spend":23,"branch:to:orchestrator":22,"step":23,"last_charge":23,"branch:to:worker":24,"branch:to:reviewer":10,"closed":11,"branch:to:park":14,"__pregel_tasks":24},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":22},"orchestrator":{"branch:to:orchestrator":21},"worker":{"branch:to:worker":23},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["__pregel_tasks","frontier","ledger"]},{"source":"loop","step":22}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (25, 'article', '1f205110-bb4f-60f1-8017-f0c4f6aff7fe', 6, '[{"step":6,"kind":"refused","task_id":"cover","role":"writer","code":"gate","reason":"Fill it in","gate":"handoff"}]', '{"leases":{"cover/2":null},"frontier":{"cover":{"attempt":3,"reason":"repeat","failure":"the same work was refused twice"}},"seen":{"cccd3fc67c403f99f42ad60a":6}}', '[{"v":4,"ts":"2026-12-31T11:55:17.089669+00:00","id":"1f205110-bb4f-60f1-8017-f0c4f6aff7fe","channel_values":{"spend":{"seconds":0.336,"steps":6,"tokens":360,"usd":0.06},"default_steps":224,"last_charge":6,"step":6,"closed":1,"head":"","phase":"running","__pregel_tasks":[],"branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":25,"arrivals":23,"ledger":25,"queue":18,"leases":25,"seen":25,"shared":11,"mail":3,"questions":18,"tallies":23,"branch:to:collect":23,"head":4,"spend":23,"branch:to:orchestrator":25,"step":23,"last_charge":23,"branch:to:worker":24,"branch:to:reviewer":10,"closed":11,"branch:to:park":14,"__pregel_tasks":25},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":22},"orchestrator":{"branch:to:orchestrator":21},"worker":{"branch:to:worker":23},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["branch:to:orchestrator","frontier","leases","ledger","seen"]},{"source":"loop","step":23}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (26, 'article', '1f205110-bb57-6554-8018-2153475dafb5', 6, '[{"step":6,"kind":"failed","task_id":"cover","role":"writer","code":"repeat","reason":"repeat: the same work was refused twice"},{"step":6,"kind":"blocked","task_id":"print","code":"dependency_failed","data":{"needs":"cover"},"reason":"dependency_failed: it needs cover"},{"step":6,"kind":"assigned","task_id":"draft","role":"writer","code":"work","data":{"attempt":1},"reason":"work, attempt 1"}]', '{"leases":{"draft/1":{"id":"draft/1","stage":"work","task_id":"draft","role":"writer","takes_lane":true,"since":7}},"tallies":{"writer":{"steps":5,"spent":{"tokens":240,"usd":0.04},"charges":4}},"frontier":{"cover":{"status":"failed","owns":false},"print":{"status":"blocked","reason":"dependency_failed"},"draft":{"role":"writer","leases":1,"owns":true}},"queue":{"drop":[[3,0,-1.0,3,"draft"]]}}', '[{"v":4,"ts":"2026-12-31T11:55:17.093076+00:00","id":"1f205110-bb57-6554-8018-2153475dafb5","channel_values":{"spend":{"seconds":0.336,"steps":7,"tokens":360,"usd":0.06},"default_steps":224,"last_charge":6,"step":6,"closed":2,"head":"","phase":"running","__pregel_tasks":[],"branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":26,"arrivals":23,"ledger":26,"queue":26,"leases":26,"seen":25,"shared":11,"mail":3,"questions":18,"tallies":26,"branch:to:collect":26,"head":4,"spend":26,"branch:to:orchestrator":26,"step":23,"last_charge":23,"branch:to:worker":24,"branch:to:reviewer":10,"closed":26,"branch:to:park":14,"__pregel_tasks":25},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":22},"orchestrator":{"branch:to:orchestrator":25},"worker":{"branch:to:worker":23},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["branch:to:collect","closed","frontier","leases","ledger","queue","spend","tallies"]},{"source":"loop","step":24}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (27, 'article', '1f205110-bbba-67e2-8019-7249df927097', 7, '[{"step":7,"kind":"charged","task_id":"draft","role":"writer","code":"settled","reason":"60 tokens, $0.01 (settled)","usage":{"tokens":60,"usd":0.01}}]', '{"arrivals":[{"kind":"receipt","seconds":0.388,"began":0.36,"charges":[{"number":7,"task_id":"draft","role":"writer","usage":{"tokens":60,"usd":0.01}}],"lease_id":"draft/1","task_id":"draft","role":"writer","returned":{"kind":"transfer","output":"Owls: [''Read for research'']","tried":["verse"],"to":"polisher","brief":"Polish it"},"messages":[{"sender":"writer","to":"researcher","task_id":"draft","payload":"Any more?"}],"glimpse":{"at":6,"shared":{"facts":["Read for research"]}},"needed":{"max_tokens":460.0,"max_usd":0.08,"max_task_usd":0.02,"max_role_usd":0.06}}],"tallies":{"writer":{"steps":5,"spent":{"tokens":300,"usd":0.05},"charges":5}},"frontier":{"draft":{"spent":{"tokens":60,"usd":0.01}}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.133674+00:00","id":"1f205110-bbba-67e2-8019-7249df927097","channel_values":{"spend":{"seconds":0.388,"steps":7,"tokens":420,"usd":0.07},"default_steps":224,"last_charge":7,"step":7,"closed":2,"head":"","phase":"running","__pregel_tasks":[],"branch:to:worker":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":27,"arrivals":27,"ledger":27,"queue":26,"leases":26,"seen":25,"shared":11,"mail":3,"questions":18,"tallies":27,"branch:to:collect":27,"head":4,"spend":27,"branch:to:orchestrator":26,"step":27,"last_charge":27,"branch:to:worker":27,"branch:to:reviewer":10,"closed":26,"branch:to:park":14,"__pregel_tasks":25},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":26},"orchestrator":{"branch:to:orchestrator":25},"worker":{"branch:to:worker":23},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["arrivals","branch:to:worker","frontier","last_charge","ledger","spend","step","tallies"]},{"source":"loop","step":25}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (28, 'article', '1f205110-bbc6-661f-801a-99a84d02490f', 7, '[{"step":7,"kind":"returned","task_id":"draft","role":"writer","code":"transfer","reason":"transfer to polisher"},{"step":7,"kind":"sent","task_id":"draft","role":"writer","code":"message","data":{"to":"researcher"},"reason":"to researcher"}]', '{"mail":{"draft":[[7,0,"researcher"]]},"seen":{"5da31340d455":7,"07d7d21e9b27":7,"d9603c3f732f":7,"4c7924fc203d":7,"e7673a88d008":7,"2ba9db9c9503":7,"5ec0daa52bc0":7,"4fd50c3dbabd":7,"15cecf31cc12":7,"21b42dcb16e9":7,"70ada8df7418":7},"frontier":{"draft":{"has_attempted":true,"work":7,"since":7,"output":7,"tried":["verse"]}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.138543+00:00","id":"1f205110-bbc6-661f-801a-99a84d02490f","channel_values":{"spend":{"seconds":0.388,"steps":7,"tokens":420,"usd":0.07},"default_steps":224,"last_charge":7,"step":7,"closed":2,"head":"","phase":"running","__pregel_tasks":[],"branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":28,"arrivals":27,"ledger":28,"queue":26,"leases":26,"seen":28,"shared":11,"mail":28,"questions":18,"tallies":27,"branch:to:collect":27,"head":4,"spend":27,"branch:to:orchestrator":28,"step":27,"last_charge":27,"branch:to:worker":28,"branch:to:reviewer":10,"closed":26,"branch:to:park":14,"__pregel_tasks":25},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":26},"orchestrator":{"branch:to:orchestrator":25},"worker":{"branch:to:worker":27},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["branch:to:orchestrator","frontier","ledger","mail","seen"]},{"source":"loop","step":26}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (29, 'article', '1f205110-bbd7-63a2-801b-5403bca16395', 7, '[{"step":7,"kind":"handed_off","task_id":"draft","role":"writer","code":"to_worker","data":{"to":["polisher"]},"reason":"to polisher"},{"step":7,"kind":"assigned","task_id":"draft","role":"researcher","code":"woken","data":{"messages":1},"reason":"woken by 1 message"}]', '{"leases":{"draft/1":null,"draft/2":{"id":"draft/2","stage":"message","task_id":"draft","role":"researcher","takes_lane":true,"inbox":[[7,0,"researcher"]],"since":8}},"seen":{"9c60372d38f54329679ddc59":7},"mail":{"draft":null},"tallies":{"researcher":{"steps":2,"spent":{"tokens":60,"usd":0.01},"charges":1}},"frontier":{"draft":{"role":"polisher","transfer":7,"handoffs":2,"has_attempted":false,"leases":2}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.145445+00:00","id":"1f205110-bbd7-63a2-801b-5403bca16395","channel_values":{"spend":{"seconds":0.388,"steps":8,"tokens":420,"usd":0.07},"default_steps":224,"last_charge":7,"step":7,"closed":2,"head":"","phase":"running","__pregel_tasks":[],"branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":29,"arrivals":27,"ledger":29,"queue":26,"leases":29,"seen":29,"shared":11,"mail":29,"questions":18,"tallies":29,"branch:to:collect":29,"head":4,"spend":29,"branch:to:orchestrator":29,"step":27,"last_charge":27,"branch:to:worker":28,"branch:to:reviewer":10,"closed":26,"branch:to:park":14,"__pregel_tasks":25},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":26},"orchestrator":{"branch:to:orchestrator":28},"worker":{"branch:to:worker":27},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["branch:to:collect","frontier","leases","ledger","mail","seen","spend","tallies"]},{"source":"loop","step":27}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (30, 'article', '1f205110-bc3a-6eee-801c-37ed25c5d4a6', 8, '[{"step":8,"kind":"charged","task_id":"draft","role":"researcher","code":"settled","reason":"60 tokens, $0.01 (settled)","usage":{"tokens":60,"usd":0.01}}]', '{"arrivals":[{"kind":"receipt","seconds":0.442,"began":0.413,"charges":[{"number":8,"task_id":"draft","role":"researcher","usage":{"tokens":60,"usd":0.01}}],"lease_id":"draft/2","task_id":"draft","role":"researcher","stage":"message","returned":{"kind":"done","output":{"hunts":"at night"},"shared":{"facts":["Read for draft"]}},"needed":{"max_tokens":520.0,"max_usd":0.09,"max_task_usd":0.03,"max_role_usd":0.03}}],"tallies":{"researcher":{"steps":2,"spent":{"tokens":120,"usd":0.02},"charges":2}},"frontier":{"draft":{"spent":{"tokens":120,"usd":0.02}}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.186280+00:00","id":"1f205110-bc3a-6eee-801c-37ed25c5d4a6","channel_values":{"spend":{"seconds":0.442,"steps":8,"tokens":480,"usd":0.08},"default_steps":224,"last_charge":8,"step":8,"closed":2,"head":"","phase":"running","__pregel_tasks":[],"branch:to:recipient":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":30,"arrivals":30,"ledger":30,"queue":26,"leases":29,"seen":29,"shared":11,"mail":29,"questions":18,"tallies":30,"branch:to:collect":30,"head":4,"spend":30,"branch:to:orchestrator":29,"step":30,"last_charge":30,"branch:to:worker":28,"branch:to:reviewer":10,"closed":26,"branch:to:park":14,"__pregel_tasks":25,"branch:to:recipient":30},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":29},"orchestrator":{"branch:to:orchestrator":28},"worker":{"branch:to:worker":27},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{}},"updated_channels":["arrivals","branch:to:recipient","frontier","last_charge","ledger","spend","step","tallies"]},{"source":"loop","step":28}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (31, 'article', '1f205110-bc41-6032-801d-537bc44a12ec', 8, '[{"step":8,"kind":"returned","task_id":"draft","role":"researcher","code":"done","reason":"done"}]', '{"leases":{"draft/2":null},"shared":{"8":{"task_id":"draft","order":3,"admitted":8,"values":{"facts":["Read for draft"]}}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.188778+00:00","id":"1f205110-bc41-6032-801d-537bc44a12ec","channel_values":{"spend":{"seconds":0.442,"steps":8,"tokens":480,"usd":0.08},"default_steps":224,"last_charge":8,"step":8,"closed":2,"head":"","phase":"running","__pregel_tasks":[],"branch:to:orchestrator":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":30,"arrivals":30,"ledger":31,"queue":26,"leases":31,"seen":29,"shared":31,"mail":29,"questions":18,"tallies":30,"branch:to:collect":30,"head":4,"spend":30,"branch:to:orchestrator":31,"step":30,"last_charge":30,"branch:to:worker":28,"branch:to:reviewer":10,"closed":26,"branch:to:park":14,"__pregel_tasks":25,"branch:to:recipient":31},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":29},"orchestrator":{"branch:to:orchestrator":28},"worker":{"branch:to:worker":27},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{},"recipient":{"branch:to:recipient":30}},"updated_channels":["branch:to:orchestrator","leases","ledger","shared"]},{"source":"loop","step":29}]');
INSERT INTO public.handrail_checkpoints OVERRIDING SYSTEM VALUE VALUES (32, 'article', '1f205110-bc48-66be-801e-f5353394bc1d', 8, '[{"step":8,"kind":"assigned","task_id":"draft","role":"polisher","code":"work","data":{"attempt":1},"reason":"work, attempt 1"}]', '{"leases":{"draft/3":{"id":"draft/3","stage":"work","task_id":"draft","role":"polisher","takes_lane":true,"since":9}},"tallies":{"polisher":{"steps":1}},"frontier":{"draft":{"leases":3}}}', '[{"v":4,"ts":"2026-12-31T11:55:17.191814+00:00","id":"1f205110-bc48-66be-801e-f5353394bc1d","channel_values":{"spend":{"seconds":0.442,"steps":9,"tokens":480,"usd":0.08},"default_steps":224,"last_charge":8,"step":8,"closed":2,"head":"","phase":"running","__pregel_tasks":[],"branch:to:collect":null},"channel_versions":{"__start__":2,"goal":3,"branch:to:intake":3,"phase":4,"surface":3,"limits":4,"default_steps":5,"tasks":3,"frontier":32,"arrivals":30,"ledger":32,"queue":26,"leases":32,"seen":29,"shared":31,"mail":29,"questions":18,"tallies":32,"branch:to:collect":32,"head":4,"spend":32,"branch:to:orchestrator":32,"step":30,"last_charge":30,"branch:to:worker":28,"branch:to:reviewer":10,"closed":26,"branch:to:park":14,"__pregel_tasks":25,"branch:to:recipient":31},"versions_seen":{"__input__":{},"__start__":{"__start__":1},"intake":{"branch:to:intake":2},"collect":{"branch:to:collect":29},"orchestrator":{"branch:to:orchestrator":31},"worker":{"branch:to:worker":27},"reviewer":{"branch:to:reviewer":9},"park":{"branch:to:park":13},"send_back":{},"recipient":{"branch:to:recipient":30}},"updated_channels":["branch:to:collect","frontier","leases","ledger","spend","tallies"]},{"source":"loop","step":30}]');


--
-- Data for Name: handrail_clocks; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_clocks VALUES ('article', 0);


--
-- Data for Name: handrail_drivers; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_drivers OVERRIDING SYSTEM VALUE VALUES (1, '0056ba5f439988d2', 'article', 25396, 'host', '2026-12-31 11:55:16 UTC', '/gone', '', 0);


--
-- Data for Name: handrail_format; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_format VALUES (2);


--
-- Data for Name: handrail_orders; Type: TABLE DATA; Schema: public; Owner: -
--



--
-- Data for Name: handrail_parcels; Type: TABLE DATA; Schema: public; Owner: -
--



--
-- Data for Name: handrail_receipts; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_receipts VALUES ('article', 'research/1', '{"kind":"receipt","lease_id":"research/1","task_id":"research","role":"researcher","returned":{"kind":"done","output":{"hunts":"at night"},"shared":{"facts":["Read for research"]}},"needed":{"max_tokens":100.0,"max_usd":0.02,"max_task_usd":0.02,"max_role_usd":0.02}}');
INSERT INTO public.handrail_receipts VALUES ('article', 'research/2', '{"kind":"receipt","lease_id":"research/2","task_id":"research","role":"editor","stage":"review","returned":{"kind":"verdict","approved":true},"needed":{"max_tokens":160.0,"max_usd":0.03,"max_task_usd":0.03,"max_role_usd":0.02}}');
INSERT INTO public.handrail_receipts VALUES ('article', 'title/1', '{"kind":"receipt","lease_id":"title/1","task_id":"title","role":"writer","returned":{"kind":"ask","question":"Which title?"},"needed":{"max_tokens":220.0,"max_usd":0.04,"max_task_usd":0.02,"max_role_usd":0.02}}');
INSERT INTO public.handrail_receipts VALUES ('article', 'legal/1', '{"kind":"receipt","lease_id":"legal/1","task_id":"legal","role":"writer","returned":{"kind":"done","output":"The legal"},"needed":{"max_tokens":280.0,"max_usd":0.05,"max_task_usd":0.02,"max_role_usd":0.03}}');
INSERT INTO public.handrail_receipts VALUES ('article', 'cover/1', '{"kind":"receipt","lease_id":"cover/1","task_id":"cover","role":"writer","returned":{"kind":"done","output":"TODO"},"needed":{"max_tokens":340.0,"max_usd":0.06,"max_task_usd":0.02,"max_role_usd":0.04}}');
INSERT INTO public.handrail_receipts VALUES ('article', 'cover/2', '{"kind":"receipt","lease_id":"cover/2","task_id":"cover","role":"writer","returned":{"kind":"done","output":"TODO"},"needed":{"max_tokens":400.0,"max_usd":0.07,"max_task_usd":0.03,"max_role_usd":0.05}}');
INSERT INTO public.handrail_receipts VALUES ('article', 'draft/1', '{"kind":"receipt","lease_id":"draft/1","task_id":"draft","role":"writer","returned":{"kind":"transfer","output":"Owls: [''Read for research'']","tried":["verse"],"to":"polisher","brief":"Polish it"},"messages":[{"sender":"writer","to":"researcher","task_id":"draft","payload":"Any more?"}],"glimpse":{"at":6,"shared":{"facts":["Read for research"]}},"needed":{"max_tokens":460.0,"max_usd":0.08,"max_task_usd":0.02,"max_role_usd":0.06}}');
INSERT INTO public.handrail_receipts VALUES ('article', 'draft/2', '{"kind":"receipt","lease_id":"draft/2","task_id":"draft","role":"researcher","stage":"message","returned":{"kind":"done","output":{"hunts":"at night"},"shared":{"facts":["Read for draft"]}},"needed":{"max_tokens":520.0,"max_usd":0.09,"max_task_usd":0.03,"max_role_usd":0.03}}');


--
-- Data for Name: handrail_reservations; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_reservations OVERRIDING SYSTEM VALUE VALUES (9, 'article', 'draft/3', 'draft', 'polisher', '', 100, 0.02, false, '');


--
-- Data for Name: handrail_runs; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_runs OVERRIDING SYSTEM VALUE VALUES (1, 'article', NULL, NULL, NULL, '{"id": "article", "objective": "Write about owls \ud83e\udd89", "constraints": ["Be brief"], "tasks": [{"id": "research", "role": "researcher", "priority": 1}, {"id": "title", "role": "writer", "priority": 1}, {"id": "legal", "role": "writer", "reviewers": [], "approval": true, "priority": 1}, {"id": "draft", "role": "writer", "after": ["research"], "rubric": "It has a source"}, {"id": "index", "role": "writer", "reviewers": []}, {"id": "cover", "role": "writer"}, {"id": "print", "role": "writer", "after": ["cover"]}], "check": "grep Owls"}', 'null');


--
-- Data for Name: handrail_starts; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.handrail_starts VALUES ('article', 'research/2');
INSERT INTO public.handrail_starts VALUES ('article', 'draft/2');
INSERT INTO public.handrail_starts VALUES ('article', 'draft/3');


--
-- Name: handrail_answers_number_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.handrail_answers_number_seq', 1, false);


--
-- Name: handrail_calls_number_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.handrail_calls_number_seq', 1, false);


--
-- Name: handrail_charges_number_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.handrail_charges_number_seq', 8, true);


--
-- Name: handrail_checkpoints_number_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.handrail_checkpoints_number_seq', 32, true);


--
-- Name: handrail_drivers_number_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.handrail_drivers_number_seq', 1, true);


--
-- Name: handrail_parcels_number_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.handrail_parcels_number_seq', 1, false);


--
-- Name: handrail_reservations_number_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.handrail_reservations_number_seq', 9, true);


--
-- Name: handrail_runs_number_seq; Type: SEQUENCE SET; Schema: public; Owner: -
--

SELECT pg_catalog.setval('public.handrail_runs_number_seq', 1, true);


--
-- Name: handrail_answers handrail_answers_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_answers
    ADD CONSTRAINT handrail_answers_pkey PRIMARY KEY (number);


--
-- Name: handrail_answers handrail_answers_run_id_question_id_key; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_answers
    ADD CONSTRAINT handrail_answers_run_id_question_id_key UNIQUE (run_id, question_id);


--
-- Name: handrail_calls handrail_calls_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_calls
    ADD CONSTRAINT handrail_calls_pkey PRIMARY KEY (number);


--
-- Name: handrail_charges handrail_charges_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_charges
    ADD CONSTRAINT handrail_charges_pkey PRIMARY KEY (number);


--
-- Name: handrail_checkpoints handrail_checkpoints_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_checkpoints
    ADD CONSTRAINT handrail_checkpoints_pkey PRIMARY KEY (number);


--
-- Name: handrail_clocks handrail_clocks_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_clocks
    ADD CONSTRAINT handrail_clocks_pkey PRIMARY KEY (run_id);


--
-- Name: handrail_drivers handrail_drivers_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_drivers
    ADD CONSTRAINT handrail_drivers_pkey PRIMARY KEY (number);


--
-- Name: handrail_format handrail_format_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_format
    ADD CONSTRAINT handrail_format_pkey PRIMARY KEY (version);


--
-- Name: handrail_orders handrail_orders_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_orders
    ADD CONSTRAINT handrail_orders_pkey PRIMARY KEY (ticket);


--
-- Name: handrail_parcels handrail_parcels_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_parcels
    ADD CONSTRAINT handrail_parcels_pkey PRIMARY KEY (number);


--
-- Name: handrail_receipts handrail_receipts_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_receipts
    ADD CONSTRAINT handrail_receipts_pkey PRIMARY KEY (run_id, lease_id);


--
-- Name: handrail_reservations handrail_reservations_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_reservations
    ADD CONSTRAINT handrail_reservations_pkey PRIMARY KEY (number);


--
-- Name: handrail_runs handrail_runs_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_runs
    ADD CONSTRAINT handrail_runs_pkey PRIMARY KEY (number);


--
-- Name: handrail_runs handrail_runs_run_id_key; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_runs
    ADD CONSTRAINT handrail_runs_run_id_key UNIQUE (run_id);


--
-- Name: handrail_starts handrail_starts_pkey; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.handrail_starts
    ADD CONSTRAINT handrail_starts_pkey PRIMARY KEY (run_id, lease_id);


--
-- Name: handrail_calls_by_lease; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX handrail_calls_by_lease ON public.handrail_calls USING btree (run_id, lease_id);


--
-- Name: handrail_charges_by_run; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX handrail_charges_by_run ON public.handrail_charges USING btree (run_id, number);


--
-- Name: handrail_checkpoints_by_run; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX handrail_checkpoints_by_run ON public.handrail_checkpoints USING btree (run_id, number);


--
-- Name: handrail_orders_by_run; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX handrail_orders_by_run ON public.handrail_orders USING btree (run_id);


--
-- Name: handrail_parcels_by_run; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX handrail_parcels_by_run ON public.handrail_parcels USING btree (run_id, kind, number);


--
-- Name: handrail_reservations_by_run; Type: INDEX; Schema: public; Owner: -
--

CREATE INDEX handrail_reservations_by_run ON public.handrail_reservations USING btree (run_id);


--
-- PostgreSQL database dump complete
--

\unrestrict sample

