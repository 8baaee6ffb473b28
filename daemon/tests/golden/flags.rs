//! Commands, flags and policy keys.

use std::process::Command;

use numasteer_testkit::{program, run};
use serde_json::Value;

use crate::expected::assert_has_every_line;

/// The command and each of its flags, and the same for its subcommands.
fn usage(words: &[&str]) -> Vec<String> {
    let help = run(Command::new(program(words[0])).args(&words[1..]).arg("-h"));
    let options = help.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
    let flags = options.flat_map(|line| line.split([' ', ',']).take(3));
    let flags = flags.filter(|word| word.starts_with('-'));
    let name = words.join(" ");
    let mut lines: Vec<String> = flags.map(|flag| format!("{name} {flag}")).collect();
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        lines.extend(usage(&[words, &[command]].concat()));
    }
    lines
}

#[test]
fn every_command_and_flag_is_still_there() {
    assert_has_every_line(
        "flags.txt",
        &[usage(&["numasteerd"]), usage(&["numasteerctl"])].concat(),
    );
}

fn keys(at: &str, schema: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
        lines.push(format!("{at}{key}"));
        lines.extend(keys(&format!("{at}{key}."), inner));
    }
    for inner in ["items", "additionalProperties"].into_iter().filter_map(|key| schema.get(key)) {
        lines.extend(keys(&format!("{at}*."), inner));
    }
    lines
}

#[test]
fn every_policy_key_is_still_there() {
    let schema = run(Command::new(program("numasteerctl")).arg("schema"));
    assert_has_every_line("keys.txt", &keys("", &serde_json::from_str(&schema).unwrap()));
}
