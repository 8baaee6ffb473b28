//! The list and the result as text.

use std::path::Path;

use numasteer_model::analysis::live::Findings;
use numasteer_model::doctor::Unavailable;
use numasteer_model::text::printable;
use numasteer_model::tune::{Action, Effect, Fate, Method, Search};

use super::look::List;
use crate::measure::render::live::{measures, sessions};

const WIDTH: usize = 100;

fn wrapped(lead: &str, text: &str) -> String {
    crate::wrap::beside(lead, text, WIDTH)
}

pub fn list(List { actions, unavailable }: &List) -> String {
    let mut text = String::from_iter(actions.iter().zip(1..).map(|(it, rank)| action(rank, it)));
    if actions.is_empty() {
        text += "Nothing was found to gain or to mend.\n";
    }
    for Unavailable { check, subject, reason } in unavailable {
        text += &wrapped("Not checked: ", &format!("{check} ({subject}): {reason}"));
    }
    text
}

pub fn list_and_next_step(all: &List) -> String {
    let ours = all.actions.iter().filter(|it| it.apply != Method::Leave);
    let mut names = Vec::from_iter(ours.map(|it| it.name));
    names.dedup();
    let mut last = "Nothing was changed, and no gain was measured.".to_owned();
    if !names.is_empty() {
        last += &format!(" `numasteerctl tune --apply` takes up: {}.", names.join(", "));
    }
    list(all) + &wrapped("", &last)
}

fn action(rank: usize, action: &Action) -> String {
    let when = match action.effect {
        Effect::Live => "now",
        Effect::NeedsRestart => "after a restart",
        Effect::ByHand => "by hand",
    };
    let mut text = format!("{rank}. {}, {when} ({})\n", action.name, printable(&action.subject));
    text += &wrapped("   ", &action.summary);
    text += &wrapped("   Evidence: ", &action.evidence);
    text += &wrapped("   Expected: ", &action.expected);
    // Not wrapped, so that they can be pasted.
    for (at, line) in action.policy.yaml().lines().enumerate() {
        text += &format!("   {:10}{}\n", if at == 0 { "Policy:" } else { "" }, printable(line));
    }
    if let Some(remedy) = &action.remedy {
        let mut lines = remedy.lines();
        text += &wrapped("   To do:    ", lines.next().unwrap_or_default().trim_end());
        text.extend(lines.map(|line| printable(line) + "\n"));
    }
    text + "\n"
}

pub fn result(search: &Search, written: Option<&Path>, notes: &[String]) -> String {
    let mut text = String::from("\n");
    for attempt in &search.attempts {
        let fate = match attempt.fate {
            Fate::Kept => "kept",
            Fate::NotCompared => "applied on its evidence, not compared",
            Fate::NotKept => "not kept",
        };
        text += &wrapped("", &format!("{}: {fate}; {}.", attempt.name, attempt.reason));
    }
    if let Some(Findings { blocks, measures: rows, sessions: groups, .. }) = &search.confirmation {
        text += &format!(
            "\nMeasured afresh in {blocks} blocks. A is the start, and B has the winners.\n"
        );
        text += &format!("{}\n{}", measures(rows), sessions(groups));
    }
    text += &match written {
        Some(path) => {
            format!("Wrote {}; delete it to undo this.\n", printable(&path.display().to_string()))
        }
        None => "Nothing was kept, and the policy is as it was.\n".into(),
    };
    text + &String::from_iter(notes.iter().map(|note| wrapped("Note: ", note)))
}
