//! What holds for every op because of how it is registered.

use oxidnn_check::Selftest;
use oxidnn_core::plan::Case;
use oxidnn_core::tensor::{DType, TensorDesc};
use oxidnn_registry::{Registration, Tensors, find, ops};
use serde_json::{Value, json};

fn described(case: &Case) -> Vec<(&'static str, TensorDesc)> {
    case.problem.operands().iter().map(|operand| (operand.name, operand.desc)).collect()
}

/// Calls `check` with random cases of every op, and their settings.
fn for_each_case(count: usize, check: impl Fn(&Registration, &Case, Value)) {
    for op in ops() {
        for case in Selftest::draw(op.generator, 5, count).unwrap().cases() {
            check(op, case, op.settings(&*case.problem).unwrap());
        }
    }
}

#[test]
fn settings_and_operands_build_the_problem_again() {
    for_each_case(200, |op, case, settings| {
        let again = op.build(&settings, &Tensors::from_iter(described(case)), &[]);
        let again = again.unwrap_or_else(|why| panic!("{case:?}: {why}"));
        assert_eq!(described(&again), described(case), "{case:?}");
        assert_eq!(again.problem.scalars(), case.problem.scalars());
    });
}

#[test]
fn a_misspelt_name_is_an_error() {
    for_each_case(1, |op, case, settings| {
        let tensors = described(case);
        let error = |settings: &Value, tensors: &[_], scalars: &[_]| {
            op.build(settings, &tensors.iter().copied().collect(), scalars).unwrap_err().to_string()
        };
        let mut misspelt = settings.clone();
        misspelt["strdie"] = json!(1);
        assert!(error(&misspelt, &tensors, &[]).contains("strdie"), "{}", op.name);
        let extra = [&tensors[..], &[("bais", tensors[0].1)]].concat();
        assert!(error(&settings, &extra, &[]).contains("bais"), "{}", op.name);
        assert!(error(&settings, &tensors, &[("alhpa", 1.0.into())]).contains("alhpa"), "{}", op.name);
    });
}

#[test]
fn a_missing_setting_is_an_error_and_a_missing_output_is_inferred() {
    let x = || Tensors::from_iter([("x", TensorDesc::new(DType::F16, &[3, 8]).unwrap())]);
    let glu = find("glu").unwrap();
    let error = glu.build(&json!({"pass": "forward", "gate": "silu"}), &x(), &[]).unwrap_err();
    assert!(error.to_string().contains("axis"), "{error}");
    let case = glu.build(&json!({"pass": "forward", "gate": "silu", "axis": 1}), &x(), &[]).unwrap();
    assert_eq!(described(&case)[1], ("y", TensorDesc::new(DType::F16, &[3, 4]).unwrap()));
}
