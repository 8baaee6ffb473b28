//! The classes' series and facts.

use numasteer_model::classes::ClassStatus;
use numasteer_model::facts::Fact;
use numasteer_model::history::EventKind;
use numasteer_model::series::{Series, counter, gauge};
use numasteer_model::status::ClusterStatus;

pub fn series(ClusterStatus { classes, weights, .. }: &ClusterStatus) -> Vec<Series> {
    let each = |value: fn(&ClassStatus) -> Option<f64>| {
        classes.iter().map(move |class| (vec![("class", class.name.clone())], value(class)))
    };
    vec![
        gauge("classes_in_force", "Whether the classes' backends have their weights.")
            .value(classes.first().map(|_| f64::from(weights.by.is_some()))),
        gauge("class_weight", "The class's CPU weight.")
            .samples(each(|it| Some(it.weight.0.into()))),
        gauge("class_backends", "Processes in the class.")
            .samples(each(|it| it.backends.map(|count| count as f64))),
        gauge("class_lifted_backends", "Those that have more weight, because others need them.")
            .samples(each(|it| it.backends.map(|_| it.lifted as f64))),
        counter("class_cpu_seconds", "CPU time that the class has used.")
            .samples(each(|it| it.cpu_seconds)),
        counter("class_cpu_wait_seconds", "Time that the class has waited for a CPU.")
            .samples(each(|it| it.cpu_wait_seconds)),
    ]
}

pub fn facts(ClusterStatus { classes, weights, .. }: &ClusterStatus) -> Vec<Fact> {
    let state = if weights.by.is_some() { "in force" } else { "not in force" };
    let fact = |_| Fact::new(EventKind::Engine, format!("the classes' weights are {state}"));
    Vec::from_iter(classes.first().map(fact))
}
