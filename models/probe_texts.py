"""The probes' text: a question, its answer and their topic."""

from typing import NamedTuple


class Fact(NamedTuple):
    question: str
    answer: str  # with spaces between words, even where the script has none
    topic: str


ENGLISH = (
    Fact(
        "why do leaves change colour",
        "Leaves turn red in autumn when the tree stops making chlorophyll.",
        "nature",
    ),
    Fact(
        "how long should an egg boil",
        "An egg is hard after it has boiled in water for about ten minutes.",
        "cooking",
    ),
    Fact(
        "when is my invoice due",
        "Each invoice must be paid within thirty days of the billing date.",
        "billing",
    ),
    Fact(
        "how do I reset my password",
        "Choose forgot password on the login page to get a reset link.",
        "login",
    ),
    Fact(
        "what causes the tides",
        "The moon's gravity pulls on the ocean and raises two tides a day.",
        "science",
    ),
    Fact(
        "where is my parcel",
        "Your parcel left the depot this morning and should arrive by Friday.",
        "shipping",
    ),
    Fact(
        "who won the cup final",
        "The visiting team won the final with a goal in the last minute.",
        "sport",
    ),
    Fact(
        "can I change my flight",
        "A flight can be changed for a fee until two hours before departure.",
        "travel",
    ),
)
# The first three, for models that read other languages.
TRANSLATIONS = {
    "German": (
        Fact(
            "warum verfärben sich die Blätter",
            "Blätter werden im Herbst rot, wenn der Baum kein Chlorophyll mehr bildet.",
            "nature",
        ),
        Fact(
            "wie lange muss ein Ei kochen",
            "Ein Ei ist hart, wenn es etwa zehn Minuten in Wasser gekocht hat.",
            "cooking",
        ),
        Fact(
            "wann ist meine Rechnung fällig",
            "Jede Rechnung muss innerhalb von dreißig Tagen bezahlt werden.",
            "billing",
        ),
    ),
    "Spanish": (
        Fact(
            "por qué cambian de color las hojas",
            "Las hojas se vuelven rojas en otoño cuando el árbol deja de producir clorofila.",
            "nature",
        ),
        Fact(
            "cuánto tiempo debe hervir un huevo",
            "Un huevo queda duro después de hervir en agua unos diez minutos.",
            "cooking",
        ),
        Fact(
            "cuándo vence mi factura",
            "Cada factura debe pagarse en un plazo de treinta días desde su emisión.",
            "billing",
        ),
    ),
    "Russian": (
        Fact(
            "почему листья меняют цвет",
            "Осенью листья краснеют, когда дерево перестаёт вырабатывать хлорофилл.",
            "nature",
        ),
        Fact(
            "сколько варить яйцо",
            "Яйцо становится крутым, если варить его в воде около десяти минут.",
            "cooking",
        ),
        Fact(
            "когда нужно оплатить счёт",
            "Каждый счёт нужно оплатить в течение тридцати дней с даты выставления.",
            "billing",
        ),
    ),
    "Arabic": (
        Fact(
            "لماذا يتغير لون أوراق الشجر",
            "تصبح الأوراق حمراء في الخريف عندما تتوقف الشجرة عن إنتاج الكلوروفيل.",
            "nature",
        ),
        Fact(
            "كم يستغرق سلق البيضة",
            "تصبح البيضة صلبة بعد أن تغلي في الماء نحو عشر دقائق.",
            "cooking",
        ),
        Fact(
            "متى يجب دفع فاتورتي", "يجب دفع كل فاتورة خلال ثلاثين يوما من تاريخ إصدارها.", "billing"
        ),
    ),
    "Hindi": (
        Fact(
            "पत्तियों का रंग क्यों बदलता है",
            "पतझड़ में पेड़ क्लोरोफिल बनाना बंद कर देता है और पत्तियाँ लाल हो जाती हैं।",
            "nature",
        ),
        Fact(
            "अंडे को कितनी देर उबालना चाहिए",
            "पानी में लगभग दस मिनट उबलने के बाद अंडा सख्त हो जाता है।",
            "cooking",
        ),
        Fact(
            "मेरा बिल कब देय है", "हर बिल का भुगतान जारी होने के तीस दिनों के भीतर करना होता है।", "billing"
        ),
    ),
    "Chinese": (
        Fact("树叶为什么会变色", "秋天 树木 停止 制造 叶绿素， 树叶 就 会 变红。", "nature"),
        Fact("鸡蛋要煮多久", "鸡蛋 在 水里 煮 大约 十 分钟 就 全 熟 了。", "cooking"),
        Fact("我的账单什么时候到期", "每张 账单 必须 在 开具 之日 起 三十 天 内 付清。", "billing"),
    ),
    "Japanese": (
        Fact(
            "葉の色はなぜ変わるのか",
            "秋に 木が 葉緑素を 作らなく なると、 葉は 赤く なります。",
            "nature",
        ),
        Fact(
            "卵は何分ゆでればよいか", "卵は お湯で 十分ほど ゆでると 固ゆでに なります。", "cooking"
        ),
        Fact(
            "請求書の支払期限はいつか",
            "請求書は 発行日から 三十日 以内に 支払う 必要が あります。",
            "billing",
        ),
    ),
    "Turkish": (
        Fact(
            "yapraklar neden renk değiştirir",
            "Ağaç sonbaharda klorofil üretmeyi bırakınca yapraklar kızarır.",
            "nature",
        ),
        Fact(
            "yumurta kaç dakika haşlanır",
            "Yumurta suda yaklaşık on dakika kaynadıktan sonra katı olur.",
            "cooking",
        ),
        Fact(
            "faturamın son ödeme tarihi ne zaman",
            "Her fatura kesildiği tarihten sonra otuz gün içinde ödenmelidir.",
            "billing",
        ),
    ),
}
UNSPACED = ("Chinese", "Japanese")
