"""Auctions: values from bids, and equilibria under new rules."""

from structural.auctions.position.allocation import run_auction
from structural.auctions.position.click_curves import invert_clicks
from structural.auctions.position.fits import PositionFit
from structural.auctions.position.logs import SearchLog
from structural.auctions.position.model import PositionAuction
from structural.auctions.scenarios import (
    AuctionFormat,
    Bidders,
    BidPreference,
    QualityScores,
    RemoveBidder,
    Reserve,
    SetAside,
    Slots,
)
from structural.auctions.sealed.data import BidData
from structural.auctions.sealed.fits import FirstPriceFit
from structural.auctions.sealed.model import FirstPrice
from structural.auctions.sealed.reserves import ReserveCurve

__all__ = [
    "AuctionFormat",
    "BidData",
    "BidPreference",
    "Bidders",
    "FirstPrice",
    "FirstPriceFit",
    "PositionAuction",
    "PositionFit",
    "QualityScores",
    "RemoveBidder",
    "Reserve",
    "ReserveCurve",
    "SearchLog",
    "SetAside",
    "Slots",
    "invert_clicks",
    "run_auction",
]
