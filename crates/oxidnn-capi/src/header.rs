//! Writes the headers from the declarations, and tests that those in the repository are current.
//! `OXIDNN_BLESS=1 cargo test -p oxidnn-capi` brings them up to date.

use std::collections::BTreeSet;
use std::path::Path;

use crate::abi::Declaration;
use crate::{enums, functions};

const WIDTH: usize = 120;

fn wrapped(start: &str, items: &[String], end: &str) -> String {
    let mut lines = vec![start.to_string()];
    for (index, item) in items.iter().enumerate() {
        let item = format!("{item}{}", if index + 1 == items.len() { end } else { "," });
        match lines.last_mut().unwrap() {
            line if line.len() + 1 + item.len() > WIDTH => lines.push(format!("    {item}")),
            line => *line += &format!("{}{item}", if index == 0 { "" } else { " " }),
        }
    }
    lines.join("\n") + "\n"
}

fn prototype(Declaration { doc, name, params }: &Declaration) -> String {
    let param = |(c_type, name, default): &(String, &str, &str)| match *default {
        "" => format!("{c_type} {name}"),
        _ => format!("{c_type} {name} OXIDNN_DEFAULT({default})"),
    };
    let params = Vec::from_iter(params.iter().map(param));
    format!("\n/*{} */\n{}", doc.join("\n *"), wrapped(&format!("miopenStatus_t {name}("), &params, ");"))
}

fn miopen_h() -> String {
    let enumeration = |(name, values): &(&str, &[(&str, u32)])| {
        let values = Vec::from_iter(values.iter().map(|(name, value)| format!("{name} = {value}")));
        wrapped("typedef enum { ", &values, &format!(" }} {name};"))
    };
    let families = functions::families();
    let types = families.iter().flat_map(|it| &it.1).flat_map(|it| &it.params).map(|it| it.0.trim_end_matches('*'));
    let is_object = |tag: &&str| {
        tag.ends_with("Descriptor")
            || ["Handle", "Problem", "FindOptions", "Solution", "OperatorArgs"]
                .map(|it| format!("miopen{it}"))
                .contains(&tag.to_string())
    };
    let tags = BTreeSet::from_iter(
        types.filter_map(|it| it.strip_suffix("_t")).filter(|it| !it.contains(' ')).filter(is_object),
    );
    let section = |(title, all): &(&str, Vec<_>)| {
        format!("\n/* ---- {title} ---- */\n{}", String::from_iter(all.iter().map(prototype)))
    };
    include_str!("header.h.in")
        .replace("@OBJECTS@\n", &String::from_iter(tags.iter().map(|tag| format!("typedef struct {tag}* {tag}_t;\n"))))
        .replace("@ENUMS@\n", &String::from_iter(enums::ALL.iter().map(enumeration)))
        .replace("@FUNCTIONS@\n", &String::from_iter(families.iter().map(section)))
}

fn version_h() -> String {
    let define = |(part, value)| format!("#define MIOPEN_VERSION_{part} {value}\n");
    let defines = String::from_iter(["MAJOR", "MINOR", "PATCH"].into_iter().zip(functions::VERSION).map(define));
    format!("/* The MIOpen release whose interface this is. Generated: do not edit. */\n#pragma once\n\n{defines}")
}

fn check(path: &str, text: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    let is_current = || std::fs::read_to_string(&path).is_ok_and(|old| old == text);
    match std::env::var_os("OXIDNN_BLESS") {
        Some(_) => std::fs::write(&path, text).unwrap(),
        None => assert!(is_current(), "{} is stale: run this test with OXIDNN_BLESS=1", path.display()),
    }
}

#[test]
fn the_headers_are_current() {
    check("include/miopen/miopen.h", &miopen_h());
    check("include/miopen/version.h", &version_h());
}
