use oxidnn_check::Trial;
use oxidnn_core::device::{Device, DeviceOptions, Stream};
use oxidnn_core::plan::{Case, Plan};

use super::*;

fn answers(kind: &str) -> Vec<Vec<&'static str>> {
    let lines = include_str!("xorwow_answers.txt").lines().filter(|line| line.starts_with(kind));
    let answers: Vec<_> = lines.map(|line| line.split(' ').skip(1).collect()).collect();
    assert!(!answers.is_empty());
    answers
}

#[test]
fn xorwow_draws_what_rocrand_draws() {
    for words in answers("stream") {
        let mut state = xorwow::states(words[0].parse().unwrap()).nth(words[1].parse().unwrap()).unwrap();
        for expected in &words[2..] {
            assert_eq!(&format!("{:08x}", xorwow::draw(&mut state)), expected, "{words:?}");
        }
    }
}

#[test]
fn xorwow_masks_are_miopens_and_change_only_if_the_states_advance() {
    let device = Device::cpu(&DeviceOptions::default()).unwrap();
    let stream = Stream::new(&device).unwrap();
    for (words, advance) in answers("mask").iter().flat_map(|words| [(words, false), (words, true)]) {
        let x = TensorDesc::new(DType::F32, &[words[2].parse().unwrap()]).unwrap();
        let generator = Generator::Xorwow { states: xorwow::USUAL_STATES, advance };
        let mut case = Case::new(Dropout::new(false, (&x, Some(&x)), x.shape(), Mask::Stored, generator).unwrap());
        case.scalars.set("rate", words[1].parse::<f64>().unwrap()).unwrap();
        let plan = Plan::new(&case.problem, &device, &Default::default()).unwrap();
        let mut trial = Trial::new(&case, &stream, 0).unwrap();
        let states = xorwow::states(words[0].parse().unwrap()).take(xorwow::USUAL_STATES);
        trial.write("states", &Vec::from_iter(states.flatten().flat_map(u32::to_ne_bytes))).unwrap();

        for expected in if advance { words[3..].to_vec() } else { vec![words[3]; 2] } {
            trial.run(&plan, false).unwrap();
            let byte = |bits: &[u8]| format!("{:02x}", bits.iter().rev().fold(0, |byte, bit| 2 * byte + bit));
            assert_eq!(trial.read("mask").unwrap().chunks(8).map(byte).collect::<String>(), expected);
        }
    }
}
