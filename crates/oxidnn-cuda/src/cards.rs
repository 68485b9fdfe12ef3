//! Targets by name, for planning and compiling where their GPU is absent.

use oxidnn_core::gpu::GpuInfo;

use crate::architecture::{Capability, Card, NAMED};

const fn card(model: &str, capability: u32, sms: usize, l2_mib: usize, clock_mhz: f64, gb_per_s: f64) -> Card<'_> {
    let capability = Capability(capability);
    Card { model, capability, sms, l2_bytes: l2_mib << 20, clock_mhz, bytes_per_us: gb_per_s * 1e3 }
}

/// In the order of their architectures, with nominal boost clocks and bandwidths. The models are the driver's names, so
/// that tuning entries from a real card are found.
const CARDS: [(&str, Card); 9] = [
    ("v100", card("Tesla V100-SXM2-16GB", 70, 80, 6, 1530.0, 898.0)),
    ("t4", card("Tesla T4", 75, 40, 4, 1590.0, 320.0)),
    ("a100", card("NVIDIA A100-SXM4-80GB", 80, 108, 40, 1410.0, 2039.0)),
    ("rtx3090", card("NVIDIA GeForce RTX 3090", 86, 82, 6, 1695.0, 936.0)),
    ("l4", card("NVIDIA L4", 89, 58, 48, 2040.0, 300.0)),
    ("rtx4090", card("NVIDIA GeForce RTX 4090", 89, 128, 72, 2520.0, 1008.0)),
    ("h100", card("NVIDIA H100 80GB HBM3", 90, 132, 50, 1980.0, 3352.0)),
    ("b200", card("NVIDIA B200", 100, 148, 126, 1965.0, 7672.0)),
    ("rtx5090", card("NVIDIA GeForce RTX 5090", 120, 170, 96, 2407.0, 1792.0)),
];

/// The card or the architecture with this name, in any case.
pub fn target(name: &str) -> Option<GpuInfo> {
    let name = name.to_ascii_lowercase();
    let card = CARDS.iter().find(|(short_name, _)| *short_name == name).map(|&(_, card)| card);
    let architecture = card.map_or(name, |card| card.capability.name());
    let &(capability, limits) = NAMED.iter().find(|(capability, _)| capability.name() == architecture)?;
    Some(card.or_else(|| typical_card(capability))?.info(limits))
}

/// An architecture stands for its last card. One that has none takes the sizes of the card before it.
fn typical_card(capability: Capability) -> Option<Card<'static>> {
    let &(_, card) = CARDS.iter().rfind(|(_, card)| card.capability.0 <= capability.0)?;
    Some(if card.capability == capability { card } else { Card { model: "NVIDIA GPU", capability, ..card } })
}

/// Every name that [`target`] takes: the architectures, then the cards.
pub fn target_names() -> impl Iterator<Item = String> {
    let architectures = NAMED.iter().map(|(capability, _)| capability.name());
    architectures.chain(CARDS.iter().map(|&(name, _)| name.into()))
}
