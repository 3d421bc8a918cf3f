"""A shop whose routes are slow for different reasons. It has no tracing code: see README.md."""

import hashlib
import time

import troubles
from flask import Flask

app = Flask(__name__)


@app.get("/product")
def product():
    """Healthy: one small read, and one call that is answered at once."""
    troubles.read_catalogue(blocks=1, size=4096)
    return {"price": troubles.ask_prices(delay=0)}


@app.get("/login")
def login():
    hashlib.pbkdf2_hmac("sha256", b"password", b"salt", 500_000)
    return {"user": "guest"}


@app.get("/search")
def search():
    return {"searched": troubles.read_catalogue(blocks=256)}


@app.get("/price")
def price():
    return {"price": troubles.ask_prices(delay=0.4)}


@app.get("/cart")
def cart():
    with troubles.held_lock(0.4):
        return {"items": 3}


@app.get("/retry")
def retry():
    for attempt in range(3):
        time.sleep(0.06 * 2**attempt)
    return {"attempts": 3}


@app.get("/pay")
def pay():
    troubles.connect_to_full_listener()
    return {"paid": True}


@app.get("/checkout")
def checkout():
    """Several causes in one request."""
    hashlib.pbkdf2_hmac("sha256", b"card", b"salt", 100_000)
    troubles.read_catalogue(blocks=64)
    troubles.connect_to_full_listener()
    with troubles.held_lock(0.15):
        return {"ordered": True}
