"""Made-up support tickets for the toy classifier. Written, and so labelled, by a model."""

import random

PROBLEMS = {
    "billing": [
        "I was charged twice this month",
        "my invoice shows the wrong amount",
        "the payment on my bill looks too high",
        "my card was declined at checkout",
        "there is a fee on my statement that I do not recognise",
        "can you send a receipt for the last payment",
        "the price went up without notice",
        "I need the tax number added to our invoices",
        "how do I change the credit card you bill",
        "you billed me for seats we do not use",
        "the discount was not applied to my invoice",
        "when is the next payment due",
    ],
    "login": [
        "I forgot my password",
        "I cannot log in to my account",
        "the reset link for my password has expired",
        "my account is locked after three tries",
        "the two-factor code never arrives",
        "I cannot sign in with my email address",
        "single sign-on sends me back to the login page",
        "it says my username is unknown",
        "I keep getting signed out",
        "my new password is not accepted",
        "I lost the phone with my authenticator",
        "the verification email for signing in is missing",
    ],
    "shipping": [
        "my package has not been delivered",
        "where is my parcel",
        "the tracking number does not update",
        "the courier left the box at the wrong door",
        "my order has not arrived yet",
        "can I change the delivery address",
        "the shipment is stuck in customs",
        "the parcel was lost on the way",
        "do you ship to Norway",
        "the delivery is a week late",
        "only half of my order was in the package",
        "when will my order be shipped",
    ],
    "bug": [
        "the app crashes when I open it",
        "I get an error when I save a report",
        "the page freezes after the update",
        "the export button does nothing",
        "search returns a blank screen",
        "the dashboard shows error 500",
        "uploads fail halfway through",
        "the chart is drawn upside down",
        "notifications are broken since the last release",
        "the editor hangs and loses my changes",
        "sync stopped working on my tablet",
        "the site is down for our whole team",
    ],
    "refund": [
        "I want my money back",
        "please refund my last order",
        "I returned the item and have had no refund",
        "how do I return these shoes",
        "can I be reimbursed for the unused months",
        "the refund has not reached my bank",
        "I would like to send it back for a full refund",
        "what is your returns policy",
        "give me the money back for this purchase",
        "I bought it by mistake and need a refund",
    ],
    "cancellation": [
        "please cancel my subscription",
        "I want to close my account",
        "how do I end my plan",
        "stop the renewal before next month",
        "we are leaving and want to terminate the contract",
        "delete my account and my data",
        "I no longer need the service",
        "unsubscribe me from the paid plan",
        "I am moving to another provider, so cancel everything",
        "do not renew my membership",
    ],
    "feature request": [
        "could you add a dark mode",
        "it would be nice to export to a spreadsheet",
        "I suggest keyboard shortcuts",
        "please support more languages",
        "are you planning a calendar integration",
        "I wish I could sort by date",
        "an offline mode would help us",
        "here is an idea for a new option",
        "we would like an API for reports",
        "consider adding reminders",
    ],
}
MOODS = {
    "positive": [
        "I love your product",
        "thanks for the great service",
        "you have always been so helpful",
        "we are very happy with it otherwise",
        "thank you, your team is wonderful",
        "really pleased so far",
    ],
    "negative": [
        "this is unacceptable",
        "I am really angry",
        "what a terrible service",
        "I am fed up with this",
        "very disappointed",
        "this is so frustrating",
    ],
    "neutral": ["", "", "just so you know", "see the details below", "let me know"],
}
HURRIES = {
    "urgent": [
        "this is urgent",
        "I need help right now",
        "please fix it today",
        "reply as soon as possible",
        "it cannot wait",
        "we need an answer immediately",
    ],
    "routine": ["", "", "", "no rush", "whenever you have time", "next week is fine"],
}
OPENINGS = ["", "", "", "hello", "hi there", "dear support", "good morning"]
HEADS = {"topic": PROBLEMS, "sentiment": MOODS, "urgency": HURRIES}


def ticket(chance: random.Random) -> tuple[str, dict[str, str]]:
    """A ticket's text, and its label under each head."""
    labels = {head: chance.choice(list(options)) for head, options in HEADS.items()}
    parts = [chance.choice(HEADS[head][label]) for head, label in labels.items()]
    chance.shuffle(parts)
    sentences = [part for part in (chance.choice(OPENINGS), *parts) if part]
    text = "".join(
        sentence + chance.choice([". ", ". ", ", ", "! ", "? "]) for sentence in sentences
    )
    return " ".join(word for word in text.split() if chance.random() > 0.08), labels
