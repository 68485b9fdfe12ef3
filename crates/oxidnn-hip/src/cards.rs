//! Targets by name, for planning and compiling where their GPU is absent.

use oxidnn_core::gpu::GpuInfo;

use crate::architecture::{Card, NAMED};

const fn card<'a>(model: &'a str, gfx: &'a str, sms: usize, l2_mib: usize, clock_mhz: f64, gb_per_s: f64) -> Card<'a> {
    Card { model, gfx, sms, l2_bytes: l2_mib << 20, clock_mhz, bytes_per_us: gb_per_s * 1e3 }
}

/// In the order of their architectures, with nominal boost clocks and bandwidths. A GPU of chiplets has the L2 of one.
const CARDS: [(&str, Card); 10] = [
    ("mi210", card("AMD Instinct MI210", "gfx90a", 104, 8, 1700.0, 1638.0)),
    ("mi300x", card("AMD Instinct MI300X", "gfx942", 304, 4, 2100.0, 5300.0)),
    ("mi355x", card("AMD Instinct MI355X", "gfx950", 256, 4, 2400.0, 8000.0)),
    ("rx6900xt", card("AMD Radeon RX 6900 XT", "gfx1030", 40, 4, 2250.0, 512.0)),
    ("rx7900xtx", card("AMD Radeon RX 7900 XTX", "gfx1100", 48, 6, 2500.0, 960.0)),
    ("rx7800xt", card("AMD Radeon RX 7800 XT", "gfx1101", 30, 4, 2430.0, 624.0)),
    ("rx7600", card("AMD Radeon RX 7600", "gfx1102", 16, 2, 2655.0, 288.0)),
    ("radeon8060s", card("AMD Radeon 8060S", "gfx1151", 20, 2, 2900.0, 256.0)),
    ("rx9060xt", card("AMD Radeon RX 9060 XT", "gfx1200", 16, 4, 3130.0, 320.0)),
    ("rx9070xt", card("AMD Radeon RX 9070 XT", "gfx1201", 32, 8, 2970.0, 640.0)),
];

/// The sizes for an architecture that has no card above. Each of those is integrated with a laptop's CPU.
const INTEGRATED: Card = card("AMD GPU", "", 6, 2, 2700.0, 90.0);

/// The card or the architecture with this name, in any case. An architecture stands for its card.
pub fn target(name: &str) -> Option<GpuInfo> {
    let name = name.to_ascii_lowercase();
    let listed = CARDS.iter().find(|(short_name, card)| *short_name == name || card.gfx == name);
    let integrated = || NAMED.iter().find(|(gfx, _)| *gfx == name).map(|&(gfx, _)| Card { gfx, ..INTEGRATED });
    Some(listed.map(|&(_, card)| card).or_else(integrated)?.info())
}

/// Every name that [`target`] takes: the architectures, then the cards.
pub fn target_names() -> impl Iterator<Item = String> {
    NAMED.iter().map(|&(gfx, _)| gfx).chain(CARDS.iter().map(|&(name, _)| name)).map(String::from)
}
