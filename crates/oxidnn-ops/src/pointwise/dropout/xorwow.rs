//! Marsaglia's XORWOW, seeded as rocRAND seeds it and dealt out as MIOpen deals it.
//!
//! With T states in use, element i of a mask takes draw i / T of state i % T.

use std::sync::LazyLock;

use oxidnn_core::plan::Decline;
use oxidnn_core::tensor::{DType, TensorDesc, Walk};
use oxidnn_core::{Result, require};

use super::{Dropout, Generator};

/// What MIOpen asks for.
pub const USUAL_STATES: usize = 16384;
/// States are used in whole groups of this many.
pub(super) const GROUP: usize = 256;

/// A counter, then five words of a shift register.
pub type State = [u32; 6];

/// The tensor that holds `count` states.
pub fn states_desc(count: usize) -> Result<TensorDesc> {
    require(count >= GROUP, "the number of XORWOW states", format_args!("at least {GROUP}"), count)?;
    TensorDesc::new(DType::U32, &[count, 6])
}

pub(super) fn states_in_use(count: usize) -> usize {
    count / GROUP * GROUP
}

/// Steps a state.
#[inline(always)]
pub(super) fn draw(state: &mut State) -> u32 {
    let [counter, x0, x1, x2, x3, x4] = *state;
    let t = x0 ^ x0 >> 2;
    *state = [counter.wrapping_add(362_437), x1, x2, x3, x4, x4 ^ x4 << 4 ^ t ^ t << 1];
    state[0].wrapping_add(state[5])
}

/// A linear map of the shift register over GF(2), as the image of each of its 160 bits.
struct Jump([[u32; 5]; 160]);

impl Jump {
    fn of(&self, register: [u32; 5]) -> [u32; 5] {
        self.0.iter().enumerate().fold([0; 5], |sum, (bit, image)| {
            let chosen = (register[bit / 32] >> (bit % 32) & 1).wrapping_neg();
            std::array::from_fn(|word| sum[word] ^ image[word] & chosen)
        })
    }
}

/// 2^67 steps, which is how far apart the states start. The counter comes full circle in that time.
static SUBSEQUENCE: LazyLock<Jump> = LazyLock::new(|| {
    let step = Jump(std::array::from_fn(|bit| {
        let mut state = [0; 6];
        state[1 + bit / 32] = 1 << (bit % 32);
        draw(&mut state);
        std::array::from_fn(|word| state[1 + word])
    }));
    (0..67).fold(step, |jump, _| Jump(jump.0.map(|image| jump.of(image))))
});

/// The states that a seed gives, in order and without end.
pub fn states(seed: u64) -> impl Iterator<Item = State> {
    let a = (seed as u32 ^ 0x2c7f_967f).wrapping_mul(1_228_688_033);
    let b = ((seed >> 32) as u32 ^ 0xa036_97cb).wrapping_mul(2_073_658_381);
    let first = [
        a.wrapping_add(123_456_789),
        a ^ 362_436_069,
        b.wrapping_add(521_288_629),
        b ^ 88_675_123,
        a.wrapping_add(5_783_321),
    ];
    let counter = a.wrapping_add(b).wrapping_add(6_615_241);
    let registers = std::iter::successors(Some(first), |&register| Some(SUBSEQUENCE.of(register)));
    registers.map(move |[x0, x1, x2, x3, x4]| [counter, x0, x1, x2, x3, x4])
}

/// The order in which the solvers visit elements: the mask's axes in row-major order, then those along which it repeats.
#[derive(Clone, Copy)]
pub(super) struct Deal {
    /// The states in use.
    pub states: usize,
    pub advance: bool,
    /// The length of the mask.
    pub draws: usize,
    /// The elements that share each draw. The r-th of draw i is numbered `r draws + i`.
    pub repeats: usize,
    /// The tensor that is read, and the one that is written.
    pub walks: [Walk; 2],
}

impl Deal {
    pub fn new(problem: &Dropout) -> Result<Self, Decline> {
        let Some(Generator::Xorwow { states, advance }) = problem.generator else {
            return Err(Decline::Needs("XORWOW"));
        };
        let rank = problem.from.rank();
        let noise = problem.noise.shape();
        let mut order = Vec::from_iter(0..rank);
        order.sort_by_key(|&axis| (axis + noise.len()).checked_sub(rank).is_some_and(|axis| noise[axis] != 1));
        let draws = problem.noise.len();
        let walks = [&problem.from, problem.result()].map(|it| Walk::in_order(it, &order));
        Ok(Self { states: states_in_use(states), advance, draws, repeats: problem.from.len() / draws.max(1), walks })
    }
}
