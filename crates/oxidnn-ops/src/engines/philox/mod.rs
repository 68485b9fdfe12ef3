//! Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and the rule by which dropout keeps an element.
//!
//! The seed is the key. The counter's high half is the offset and its low half numbers the draws, four at a time. So
//! each (seed, offset) is a stream of its own, any draw of which can be had at once.

use oxidnn_core::gpu::SourceFile;
use oxidnn_core::{Result, require, source_file};

/// The same generator on a GPU.
pub static SOURCE: SourceFile = source_file!("philox.cuh");

/// One stream of draws. Mirrors `Philox` in philox.cuh.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Philox {
    /// The key.
    pub seed: u64,
    /// The upper half of the counter.
    pub offset: u64,
}

impl Philox {
    /// The draws `4 first..4 (first + N)`: word w of block b is at `[w][b]`, so that the blocks vectorise.
    /// Only the low halves count. Keeping 64 bits spares the vector multiplications all shuffling.
    #[inline(always)]
    fn blocks<const N: usize>(self, first: u64) -> [[u64; N]; 4] {
        let numbers: [u64; N] = std::array::from_fn(|lane| first.wrapping_add(lane as u64));
        let mut words = [numbers, numbers.map(|number| number >> 32), [self.offset; N], [self.offset >> 32; N]];
        let (mut key, times) =
            ([self.seed, self.seed >> 32], |word: u64, by: u64| (word & 0xffff_ffff).wrapping_mul(by));
        for _ in 0..10 {
            let [c0, c1, c2, c3] = &mut words;
            for ((c0, c1), (c2, c3)) in c0.iter_mut().zip(c1).zip(c2.iter_mut().zip(c3)) {
                let a = times(*c0, 0xd251_1f53);
                let b = times(*c2, 0xcd9e_8d57);
                *c0 = b >> 32 ^ *c1 ^ key[0];
                *c1 = b;
                *c2 = a >> 32 ^ *c3 ^ key[1];
                *c3 = a;
            }
            key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
        }
        words
    }

    /// The draw numbered `index`.
    #[inline(always)]
    pub fn draw(self, index: u64) -> u32 {
        self.blocks::<1>(index / 4)[index as usize % 4][0] as u32
    }

    /// Sets `mask[i]` to 1 if the draw `first + i step` keeps its element, and else to 0. Call it inside `dispatch!`.
    #[inline(always)]
    pub fn mask(self, rate: Rate, first: u64, step: u64, mask: &mut [f32]) {
        const BLOCKS: usize = 32;
        let kept = |draw| if rate.keeps(draw) { 1.0 } else { 0.0 };
        if step == 0 {
            return mask.fill(kept(self.draw(first)));
        }
        if step > 1 || mask.len() < 16 {
            return mask.iter_mut().zip(0..).for_each(|(keep, i)| *keep = kept(self.draw(first + i * step)));
        }
        let mut index = first;
        let mut rest = mask;
        while !rest.is_empty() {
            let [a, b, c, d] = &self.blocks::<BLOCKS>(index / 4);
            let mut batch = [[0.0; 4]; BLOCKS];
            for (four, ((a, b), (c, d))) in batch.iter_mut().zip(a.iter().zip(b).zip(c.iter().zip(d))) {
                *four = [kept(*a as u32), kept(*b as u32), kept(*c as u32), kept(*d as u32)];
            }
            let batch = &batch.as_flattened()[index as usize % 4..];
            let (now, later) = rest.split_at_mut(batch.len().min(rest.len()));
            now.copy_from_slice(&batch[..now.len()]);
            index += now.len() as u64;
            rest = later;
        }
    }
}

/// A dropout rate, as kernels use it. Mirrors `Rate` in philox.cuh.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rate {
    /// The lowest draw that keeps an element.
    threshold: u32,
    /// What kept elements are multiplied by. Zero if none are kept.
    pub scale: f32,
}

/// A draw as a number in (0, 1], rounded as rocRAND rounds it.
pub fn uniform(draw: u32) -> f32 {
    const UNIT: f32 = 1.0 / (1u64 << 32) as f32;
    draw as f32 * UNIT + UNIT
}

impl Rate {
    /// An element is kept if its draw's [`uniform`] is above `rate`.
    pub fn new(rate: f64) -> Result<Self> {
        require((0.0..=1.0).contains(&rate), "the dropout rate", "from 0 to 1", rate)?;
        let rate = rate as f32;
        let with_bit = |low: u32, bit: u32| if uniform((low | 1 << bit) - 1) <= rate { low | 1 << bit } else { low };
        Ok(Self {
            threshold: (0..32).rev().fold(0, with_bit),
            scale: if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 },
        })
    }

    /// Whether dropout keeps the element that drew this.
    #[inline(always)]
    pub fn keeps(self, draw: u32) -> bool {
        (draw >= self.threshold) & (self.scale != 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answers that its authors publish with Random123.
    #[test]
    fn philox_gives_the_known_answers() {
        let block = |seed, offset, block| Philox { seed, offset }.blocks::<1>(block).map(|[word]| word as u32);
        assert_eq!(block(0, 0, 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(block(!0, !0, !0), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
        assert_eq!(
            block(0x299f_31d0_a409_3822, 0x0370_7344_1319_8a2e, 0x85a3_08d3_243f_6a88),
            [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]
        );
    }

    #[test]
    fn the_threshold_is_where_the_uniform_passes_the_rate() {
        for given in [0.0, 1e-12, 1e-9, 0.1, 0.5, 0.999_999_94, 1.0] {
            let rate = Rate::new(given).unwrap();
            for draw in [0, rate.threshold.saturating_sub(1), rate.threshold, u32::MAX] {
                assert_eq!(rate.keeps(draw), uniform(draw) > given as f32, "{draw} at {given}");
            }
        }
        assert!([-0.1, 1.1, f64::NAN].into_iter().all(|rate| Rate::new(rate).is_err()));
    }
}
