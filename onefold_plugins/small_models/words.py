"""What the English or Chinese words of a task or a reply say that it is."""

import difflib
import re

MAX_COMPARED = 2000  # of words or lines
MAX_COMPARED_CHARACTERS = 20 * MAX_COMPARED

DEFINITION = re.compile(r"(?m)^[\w ]*?\b(?:def|class|function|func|fn) (\w+)")
COMMENT = re.compile(r"\s*(#|//|/\*|<!--|\.\.\.|…)")
REMOVAL = re.compile(r"(?i)\b(remove|delete|drop|get rid|take out)|删|去掉|移除")
RENAMING = re.compile(
    r"(?i)\b(renam|name\b|call it|called|replace|change (\S+ ){1,3}to\b)"
    r"|名|[改换][成为]"  # 名 is in each word for renaming
)
ADDITION = re.compile(r"(?i)\b(add|append|insert)\b|加|新增")
RETURNING = re.compile(r"(?i)return|返回")
SURROUNDINGS = re.compile(  # named only as a place or a pattern, as in "remove the print from load"
    r"(?ai)\b(from|in|inside|like|keep|leave|except|so) (the )?((function|class|section) )?\w+"
    r"|\b\w+ ?(函数|类)?[里中]|保留 ?\w+"
)
MOVE_REQUEST = (  # of the file itself, and not of its name in another
    r"(?i)\b(rename|move) (the )?(file )?`?{0}`? (in)?to (?!\S+ in )"
    r"|(^|[，。]|请)[把将] ?(文件 ?)?`?{0}`? ?(文件)?(重命名|改名|移动?到)"
)
RUN_REQUEST = re.compile(r"(?i)\b(and|then) run\b|(然后|并|再)(运行|执行|跑)")
EDITORS = "vi|vim|nvim|nano|pico|emacs|notepad|code"
FOR_A_PERSON = re.compile(rf"(?m)^(\$ )?({EDITORS}|sudo) |\binstall ")
ONLINE = re.compile(r"(?i)\bonline|\bthe (web|internet)\b(?!\.\w)|https?://|网上|[上联]网")
CHINESE_CHANGE = "[改加删写换移修建]|生成|实现|保存|命名"
CHANGE_REQUEST = re.compile(
    r"(?i)\b(fix|add|create|write|change|update|rename|move|remove|delete|replace|implement"
    r"|make|set|convert|edit|save|refactor|generate|put|copy|append|insert|repair|correct)\b"
    rf"|{CHINESE_CHANGE}"
)
ANNOUNCEMENT = re.compile(
    r"(?i)(\b(I will|I'll|I am going to|I'm going to|let me(?! know)|let's) (now |first |next )?"
    r"(use|run|read|check|edit|write|create|update|fix|add|look|start|open|search|modify"
    r"|make|call)\b"
    r"|(让我|我将|我来|我先)[^。]{0,6}(运行|读取|查看|检查|修改|创建|编写|执行|搜索))"
    r"[^\n?？]{0,200}$"  # at the very end, and not as a question
)
CLAIM = re.compile(
    r"\b(been|I have|I've) (changed|updated|fixed|added|renamed|created|edited|written)"
    r"|已经?(修改|更新|添加|创建)"
)
QUESTION = re.compile(  # one clause
    r"(?i)^(how|why|what|which|who)\b([^.,?!\n]|\.\w)*"
    r"|((^|(?<=[.,?!] ))(explain|describe|review)|\b(tell|show) me)\b((?! and )[^.,?!\n]|\.\w)*"
    r"|(^|(?<=[.,?!:] ))(how|why|what|which|who|where|when|is|are|does|did|should)\b"
    r"([^.?!\n]|\.\w)*\?"
    rf"|(?<![^，。？！\n])((?!{CHINESE_CHANGE})[^，。？！\n])*"
    r"(怎么|如何|什么|哪|解释|多少|是否|几[个行次条])[^，。？！\n]*"
)


def is_question(request: str) -> bool:
    rest, questions = QUESTION.subn("", request)
    return bool(questions) and not CHANGE_REQUEST.search(rest)


def asks_to_move(request: str, name: str) -> bool:
    pattern = MOVE_REQUEST.format(re.escape(name))
    return bool(re.search(pattern, request))


def words_of(text: str) -> set[str]:
    return set(re.findall(r"[a-z\d_]{3,}|[\u4e00-\u9fff]{2}", text.lower()))


def tokens_of(text: str) -> list[str]:
    """Its first words and marks: a comparison's time can grow with the square of their number."""
    tokens = re.findall(r"\w+|\S", text[:MAX_COMPARED_CHARACTERS])
    return tokens[:MAX_COMPARED]


def likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, tokens_of(first), tokens_of(second)).ratio()


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text, re.ASCII))
