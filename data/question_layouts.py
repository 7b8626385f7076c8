"""Published layouts of questions and dialogues. Each function turns one row into rows of our own layout."""

import math
import re

from .demonstrations import best_sentence, finqa_steps, gsm8k_steps, search_steps
from .example import Json
from .own_layout import passage, strings, text

GSM8K_ANSWER = re.compile(r"####\s*(-?[\d,.]+)\s*$")


def gsm8k(row: Json) -> list[Json]:
    solution, _, answer = row["answer"].rpartition("####")
    answer = answer.strip().replace(",", "")
    return [{"answers": [answer], "grader": "math", "demonstration": gsm8k_steps(solution, answer)}]


def competition_math(row: Json) -> list[Json]:
    """MATH-500 gives the answer. In the full MATH set it is the solution's last \\boxed{}."""
    converted = {"question": row["problem"], "grader": "math", "id": row.get("unique_id", row["id"])}
    converted["category"] = row.get("subject", row.get("type"))
    if "answer" in row or "solution" in row:
        answer = row["answer"] if "answer" in row else last_boxed(row["solution"])
        converted["answers"] = [answer]
        if row.get("solution") and answer != "":
            converted["demonstration"] = [{"think": row["solution"], "answer": answer}]
    return [converted]


def last_boxed(solution: str) -> str:
    r"""What the last `\boxed{...}` holds, or "". This is the rule of rewards.last_boxed, which data/ cannot import.

    >>> last_boxed(r"Not \boxed{1} but $\boxed{\frac{1}{2}}$.")
    '\\frac{1}{2}'
    """
    *before, rest = re.split(r"\\boxed\s*\{", solution)
    depth = 1
    for token in re.finditer(r"\\.|[{}]", rest if before else ""):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return rest[: token.start()].strip()
    return ""


def finqa(row: Json) -> list[Json]:
    qa = row["qa"]
    table = "\n".join(" | ".join(cells) for cells in row["table"])
    question = "\n\n".join([" ".join(row["pre_text"]), table, " ".join(row["post_text"]), qa["question"]])
    converted = {"question": question, "dialogue": row.get("filename")}  # one report stays on one side of a split
    if "exe_ans" in qa:
        answers = finqa_answers(qa["exe_ans"], qa.get("answer", ""))
        steps = finqa_steps(qa.get("program", ""), row["table"], answers[0].removeprefix("~"))
        grader = "qa" if isinstance(qa["exe_ans"], str) else "math"
        converted |= {"answers": answers, "grader": grader, "demonstration": steps}
    return [converted]


def finqa_answers(result: float | str, stated: str) -> list[str]:
    """The program's result is the gold ("~": to within 1%). The stated answer counts too if it is that result rounded.

    >>> finqa_answers(0.01266, "1.3%"), finqa_answers(68.4, "78.4"), finqa_answers(114.0, "114")
    (['1.3%', '~0.01266'], ['~68.4'], ['114'])
    """
    if isinstance(result, str):
        return [result]
    gold = str(int(result)) if result == int(result) else "~" + text(result, "exe_ans")
    if rounded := re.match(r"(-?\d+\.?(\d*))%?", stated.strip()):
        half_unit = 0.51 * 10 ** -len(rounded[2])
        for exact in (result, 100 * result):
            if abs(float(rounded[1]) - exact) <= half_unit and math.isclose(float(rounded[1]), exact, rel_tol=0.1):
                return strings([rounded[0], gold], "answer")
    return [gold]


def hotpotqa(row: Json) -> list[Json]:
    """Also 2WikiMultiHopQA's own layout. The hub's copy stores each list of pairs as a pair of lists."""
    context, facts = row["context"], row["supporting_facts"]
    if isinstance(context, dict):
        context = zip(context["title"], context["sentences"], strict=True)
        facts = list(zip(facts["title"], facts["sent_id"], strict=True))
    sentences = {title: [sentence.strip() for sentence in paragraph] for title, paragraph in context}
    passages = {title: {"title": title, "text": " ".join(paragraph)} for title, paragraph in sentences.items()}
    support = {
        title: " ".join(sentence for index, sentence in enumerate(sentences[title]) if index in indices)
        for title in dict(facts)
        if title in sentences and (indices := [index for other, index in facts if other == title])
    }
    # A page that the question names is searched before the page that it leads to.
    hops = sorted(support.items(), key=lambda hop: hop[0].split(" (")[0].lower() not in row["question"].lower())
    return [
        {
            "id": row.get("_id", row["id"]),
            "category": row.get("type"),
            "grader": "qa",
            "passages": list(passages.values()),
            "gold_passages": [passage(passages[title]).id for title in support],
            "demonstration": search_steps(hops, row.get("answer", "")),
        }
    ]


def musique(row: Json) -> list[Json]:
    """Each step of the decomposition is a search, in which "#1" stands for the first step's answer."""
    passages = {item["idx"]: {"title": item["title"], "text": item["paragraph_text"]} for item in row["paragraphs"]}
    converted = {"passages": list(passages.values()), "grader": "qa", "answers": []}
    if not row.get("answerable", True):
        return [converted]
    steps, hops = row["question_decomposition"], []
    for step in steps:
        query = re.sub(r"#(\d)\b", lambda earlier: steps[int(earlier[1]) - 1]["answer"], step["question"])
        source = passages[step["paragraph_support_idx"]]
        hops.append((query.replace(" >>", ""), best_sentence(source["text"], step["answer"])))
    return [
        converted
        | {
            "category": f"{len(steps)}hop",
            "answers": [row["answer"], *row.get("answer_aliases", [])],
            "gold_passages": [passage(passages[step["paragraph_support_idx"]]).id for step in steps],
            "demonstration": search_steps(hops, row["answer"]),
        }
    ]


def flashrag(row: Json) -> list[Json]:
    return [{"answers": row["golden_answers"], "grader": "qa"}]


def verl(row: Json) -> list[Json]:
    """The prompt carries its trainer's instructions on format, which would contradict ours: keep the bare question."""
    *history, last = row["prompt"]
    info, gold = row.get("extra_info", {}), row["reward_model"]["ground_truth"]
    question = info.get("question") or row.get("question")
    if not question or question not in last["content"]:
        question = last["content"]
    gold = gold["target"] if isinstance(gold, dict) else gold  # Search-R1 wraps its answers
    converted = {
        "messages": [*history, last | {"content": question}],
        "answers": gold if isinstance(gold, list) else [gold],
        "category": row.get("data_source"),
        "grader": "math" if row.get("ability", "").lower() == "math" else "qa",
    }
    if GSM8K_ANSWER.search(str(info.get("answer"))):
        converted["demonstration"] = gsm8k(info)[0]["demonstration"]
    return [converted]


def alternate(history: list[str], question: str) -> list[Json]:
    if not isinstance(history, list) or len(history) % 2:
        raise ValueError("the history must be a list in which questions and answers alternate")
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": said} for index, said in enumerate([*history, question])]


def qrecc(row: Json) -> list[Json]:
    """Apple's layout and SCAI's. TopiOCQA shares the fields, and adds a gold passage and more answers."""
    others = row.get("Additional_answers", [])
    others = others["Answer"] if isinstance(others, dict) else [other["Answer"] for other in others]
    answer = row.get("Truth_answer", row.get("Answer"))
    gold = row.get("Gold_passage", {})
    passages = [gold | {"title": gold["title"].replace(" [SEP] ", ": ")}] if gold.get("text") else []
    return [
        {
            "id": f"{row['Conversation_no']}_{row['Turn_no']}",
            "dialogue": row["Conversation_no"],
            "category": row.get("Conversation_source"),
            "messages": alternate(row["NewContext"] if "NewContext" in row else row["Context"], row["Question"]),
            "answers": None if answer is None else [answer, *others],
            "grader": "qa",
            "rewrite": row.get("Truth_rewrite", row.get("Rewrite")),
            "passages": passages,
            "gold_passages": row.get("Truth_passages", [passage(item).id for item in passages]),
        }
    ]


def canard(row: Json) -> list[Json]:
    """The history opens with two titles. There is no answer, so this serves only with a reward of your own."""
    topic = {"role": "system", "content": "The topic is " + ": ".join(row["History"][:2])}
    messages = [topic, *alternate(row["History"][2:], row["Question"])]
    return [{"messages": messages, "rewrite": row["Rewrite"], "dialogue": row["QuAC_dialog_id"]}]


def mtrag(row: Json) -> list[Json]:
    roles = {"user": "user", "agent": "assistant"}
    passages = [context | {"id": context["document_id"]} for context in row.get("contexts", [])]
    return [
        {
            "id": row["task_id"],
            "dialogue": row["task_id"].partition("<::>")[0],
            "category": " ".join(row.get("Answerability") or row.get("answerability") or []).lower(),
            "messages": [{"role": roles[turn["speaker"]], "content": turn["text"]} for turn in row["input"]],
            "answers": [target["text"] for target in row["targets"]],
            "grader": "qa",
            "passages": passages,
            "gold_passages": [item["id"] for item in passages],
            "annotations": [],  # MTRAG's own, on relevance, are not R2IF's
        }
    ]
