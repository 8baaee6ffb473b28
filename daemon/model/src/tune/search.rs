//! Which actions are kept. Picking the best of several noisy comparisons favours luck, so the
//! winners must win again, together, in a comparison that had no part in picking them.

use serde::Serialize;

use super::action::{Action, Method};
use super::keys::Keys;
use crate::analysis::live::{Findings, Measure, Verdict};

/// A gain in another measure is not kept if throughput seemed to fall below this share.
const LEAST_THROUGHPUT: f64 = 0.9;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Search {
    /// In the order of the list.
    pub attempts: Vec<Attempt>,
    /// All the winners, as B, against the start. `None` if nothing won.
    pub confirmation: Option<Findings>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Attempt {
    pub name: &'static str,
    #[serde(skip)]
    pub action: Action,
    pub fate: Fate,
    pub reason: String,
    /// With it, as B, against the winners before it.
    pub comparison: Option<Findings>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// It won, and the winners were confirmed.
    Kept,
    /// On its evidence, with no comparison.
    NotCompared,
    NotKept,
}

impl Search {
    pub fn kept(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.iter().filter(|attempt| attempt.fate != Fate::NotKept)
    }

    /// Each one's place among the attempts, and its keys.
    fn winners(&self) -> impl Iterator<Item = (usize, Keys)> {
        let won = self.attempts.iter().enumerate().filter(|(_, it)| it.fate == Fate::Kept);
        won.map(|(place, attempt)| (place, attempt.action.policy.clone()))
    }
}

impl Attempt {
    fn take_back(&mut self, why: &str) {
        self.fate = Fate::NotKept;
        self.reason = format!("it won once, but a fresh comparison did not confirm it ({why})");
    }
}

/// `compare` is given a name for B, and what A and B each add to the starting policy. Its first
/// error ends the search, with nothing kept.
pub fn search<E>(
    actions: &[Action],
    mut compare: impl FnMut(&str, [&Keys; 2]) -> Result<Findings, E>,
) -> Result<Search, E> {
    let mut search = Search::default();
    let mut winners = Keys::default();
    let mut is_idle = false;
    for action in actions {
        let (fate, reason, comparison) = match action.apply {
            Method::Leave => continue,
            Method::OnEvidence => {
                (Fate::NotCompared, "it cannot be switched back and forth".into(), None)
            }
            Method::Compare if is_idle => (Fate::NotKept, "the server was idle".into(), None),
            Method::Compare => {
                let with_it = winners.clone().with(&action.policy);
                let findings = compare(action.name, [&winners, &with_it])?;
                is_idle = findings.blocks == 0;
                match judge(&findings) {
                    Ok(gain) => {
                        winners = with_it;
                        (Fate::Kept, gain, Some(findings))
                    }
                    Err(why) => (Fate::NotKept, why, Some(findings)),
                }
            }
        };
        let action = action.clone();
        search.attempts.push(Attempt { name: action.name, action, fate, reason, comparison });
    }
    // Beside a real gain, a lucky winner would pass the confirmation too. So each must win twice.
    let places = Vec::from_iter(search.winners().map(|(place, _)| place));
    for &place in places.iter().filter(|_| places.len() > 1) {
        let others = search.winners().filter(|(other, _)| *other != place);
        let others = Keys::from_iter(others.map(|(_, keys)| keys));
        let findings = compare(search.attempts[place].name, [&others, &winners])?;
        if let Err(why) = judge(&findings) {
            search.attempts[place].take_back(&why);
            winners = others;
        }
    }
    if winners.is_empty() {
        return Ok(search);
    }
    let findings = compare("winners", [&Keys::default(), &winners])?;
    if let Err(why) = judge(&findings) {
        for attempt in search.attempts.iter_mut().filter(|it| it.fate == Fate::Kept) {
            attempt.take_back(&why);
        }
    }
    Ok(Search { confirmation: Some(findings), ..search })
}

/// What B gains, or why it is not kept.
fn judge(findings: &Findings) -> Result<String, String> {
    let reason = findings.reason.replacen("B ", "it ", 1);
    let tps = findings.measures.iter().find(|row| row.measure == Measure::Tps);
    let seems_slower =
        tps.and_then(|row| row.ratio).is_some_and(|it| it.estimate < LEAST_THROUGHPUT);
    match findings.verdict {
        Verdict::Better if seems_slower => {
            Err(format!("inconclusive: {reason}, but may lose throughput"))
        }
        Verdict::Better => Ok(reason),
        Verdict::Worse => Err(format!("worse: {reason}")),
        Verdict::NoDifference => Err(format!("no difference: {reason}")),
        Verdict::Inconclusive => Err(format!("inconclusive: {reason}")),
    }
}
