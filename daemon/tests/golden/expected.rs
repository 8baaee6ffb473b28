//! The release's files, and the two ways of comparing JSON with them. Fields may always be added.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

pub fn is_recording() -> bool {
    std::env::var_os("NUMASTEER_GOLDEN").is_some_and(|mode| mode == "record")
}

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/f60d1af").join(name)
}

/// What the release gave where this build gives `actual`.
fn released(name: &str, actual: &str) -> String {
    if is_recording() {
        fs::write(path(name), actual).unwrap();
    }
    fs::read_to_string(path(name)).unwrap()
}

#[track_caller]
pub fn assert_has_every_line(name: &str, actual: &[String]) {
    let released = released(name, &(actual.join("\n") + "\n"));
    let lost: Vec<&str> =
        released.lines().filter(|it| !actual.iter().any(|new| new == it)).collect();
    assert!(!released.trim().is_empty() && lost.is_empty(), "{name} has lost {lost:#?}");
}

#[derive(Clone, Copy, PartialEq)]
pub enum Same {
    Values,
    /// For live figures: a null, or an empty list, says nothing of the type.
    Types,
}

#[track_caller]
pub fn assert_json(name: &str, same: Same, actual: &Value) {
    let released = serde_json::from_str(&released(name, &format!("{actual:#}\n"))).unwrap();
    let found = differences("", &released, actual, same);
    assert!(found.is_empty(), "{name}: {found:#?}");
}

fn differences(at: &str, old: &Value, new: &Value, same: Same) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            let field = |(key, old): (&String, &Value)| match new.get(key) {
                Some(new) => differences(&format!("{at}.{key}"), old, new, same),
                // Keys that are ids, such as a CPU's, depend on the machine.
                None if same == Same::Types && key.parse::<u32>().is_ok() => Vec::new(),
                None => vec![format!("{at}.{key} is gone")],
            };
            old.iter().flat_map(field).collect()
        }
        (Value::Array(old), Value::Array(new)) if same == Same::Types || old.len() == new.len() => {
            let item = |(index, (old, new))| differences(&format!("{at}[{index}]"), old, new, same);
            old.iter().zip(new).enumerate().flat_map(item).collect()
        }
        _ if old == new => Vec::new(),
        _ if same == Same::Types && has_same_type(old, new) => Vec::new(),
        _ => vec![format!("{at} was {old} and is {new}")],
    }
}

fn has_same_type(old: &Value, new: &Value) -> bool {
    old.is_null() || new.is_null() || std::mem::discriminant(old) == std::mem::discriminant(new)
}

#[test]
fn a_lost_or_changed_field_is_a_difference_and_a_new_one_is_not() {
    use serde_json::json;
    let old = json!({"a": 1, "b": [{"c": "x"}]});
    let count = |new, same| differences("", &old, &new, same).len();
    assert_eq!(count(json!({"a": 1, "b": [{"c": "x", "d": 0}]}), Same::Values), 0);
    assert_eq!(count(json!({"a": 2, "b": []}), Same::Values), 2);
    assert_eq!(count(json!({"a": 2, "b": []}), Same::Types), 0);
    assert_eq!(count(json!({"a": "1", "b": [{}]}), Same::Types), 2);
}
