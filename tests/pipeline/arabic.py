"""Mixed Arabic and Latin texts, and the order in which a browser draws their pieces."""

# Texts, each with its pieces as they must be drawn from left to right
ORDERS = {
    "<s>ذهب<mask>إلى المدرسة.": [".", "المدرسة", "إلى", "<mask>", "ذهب", "<s>"],
    "<s><mask> الولد<unk></s>": ["</s>", "<unk>", "الولد", "<mask>", "<s>"],
    "أحب لغة Python كثيرا!": ["!", "كثيرا", "Py", "thon", "لغة", "أحب"],
    "Python لغة سهلة وجميلة!": ["!", "وجميلة", "سهلة", "لغة", "Python"],
    "<s>The word كتاب جديد is<mask>.": ["<s>", "word", "جديد", "كتاب", "is", "<mask>", "."],
}
TOKENS = [
    "<s>",
    "<mask>",
    " أح",
    "ب",
    " Py",
    "thon",
    " منذ",
    " 20",
    "19",
    " 7",
    " ",
    "8",
    "!",
    "</s>",
]
TOKEN_ORDER = ["</s>", "!", "8", "7", "20", "19", "منذ", "Py", "thon", "ب", "أح", "<mask>", "<s>"]

# The pieces of an element's text, in the order in which their glyphs are drawn from the left
DRAWN_ORDER = """(element, pieces) => {
    const place = piece => {
        const texts = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
        while (!texts.nextNode().data.includes(piece));
        const range = document.createRange(), start = texts.currentNode.data.indexOf(piece);
        range.setStart(texts.currentNode, start);
        range.setEnd(texts.currentNode, start + piece.length);
        return range.getBoundingClientRect().x;
    };
    return pieces.sort((a, b) => place(a) - place(b));
}"""


def drawn_order(element, pieces):
    return element.evaluate(DRAWN_ORDER, sorted(pieces))
