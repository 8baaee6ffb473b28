//! The detector on seconds that `lab/incidents --evidence` and the lab's group `incidents` saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use numasteer_model::incident::Incident;
use numasteer_model::watch::{Detector, Second};
use numasteer_testkit::{Site, complaint, run};
use serde::Deserialize;
use serde_json::{Map, Value, json};

#[derive(Deserialize)]
struct Staged {
    name: String,
    cause: String,
    also: Option<String>,
    culprit: Map<String, Value>,
    at: f64,
}

fn replay(file: &Path) -> (Vec<Staged>, Vec<Incident>) {
    let text = run(Command::new("gzip").arg("-dc").arg(file));
    let (staged, seconds) = text.split_once('\n').unwrap();
    let (mut detector, mut incidents) = (Detector::default(), BTreeMap::new());
    for second in seconds.lines() {
        detector.add(&serde_json::from_str::<Second>(second).unwrap());
        incidents.extend(detector.incidents().into_iter().map(|it| (it.start, it)));
    }
    (serde_json::from_str(staged).unwrap(), incidents.into_values().collect())
}

impl Staged {
    fn is_explained_by(&self, incident: &Incident) -> bool {
        let culprit = json!(incident.finding.culprit);
        let has = |cause: &String| incident.also.iter().any(|it| it.cause.name() == cause);
        incident.finding.cause.name() == self.cause
            && self.also.as_ref().is_none_or(has)
            && self.culprit.iter().all(|(name, value)| culprit[name] == *value)
            && (incident.start as f64 - self.at).abs() <= 3.0
    }
}

#[test]
fn each_staged_cause_is_found_and_healthy_load_has_none() {
    let (mut wrong, mut count, mut remedies) = (Vec::new(), 0, BTreeSet::new());
    for file in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/why/evidence").read_dir().unwrap()
    {
        let (staged, incidents) = replay(&file.unwrap().path());
        remedies.extend(incidents.iter().flat_map(|it| it.finding.remedy.policy.clone()));
        if staged.is_empty() {
            wrong.extend(incidents.iter().map(|it| format!("healthy: {it:?}")));
        }
        // A crash is not found in the seconds, but between them.
        for case in staged.iter().filter(|case| case.cause != "crash") {
            count += 1;
            if !incidents.iter().any(|it| case.is_explained_by(it)) {
                let near = incidents.iter().filter(|it| (it.start as f64 - case.at).abs() < 8.0);
                wrong.push(format!("{} at {}: {:?}", case.name, case.at, Vec::from_iter(near)));
            }
        }
    }
    assert!(wrong.is_empty() && count >= 23, "of {count}:\n{}", wrong.join("\n\n"));

    // Each key is taken as it is given.
    assert!(remedies.len() >= 4, "{remedies:?}");
    for (key, value) in remedies {
        let nested = key.rsplit('.').fold(value, |inner, name| format!("{{{name}: {inner}}}"));
        let site = Site::new(&format!("{{version: 1, engine: {{mode: attach}}, {}", &nested[1..]));
        let check = site.try_ctl(&["check", "policy.yaml"]);
        assert_ne!(check.status.code(), Some(2), "{nested}: {}", complaint(&check));
    }
}
