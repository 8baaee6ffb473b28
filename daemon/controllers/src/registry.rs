//! The one list of controllers.

use numasteer_model::facts::Fact;
use numasteer_model::series::Series;
use numasteer_model::status::Status;

use crate::clusters;
use crate::controller::Controller;

/// They are released in this order, so those that wait for another program come last.
pub static REGISTRY: &[Controller] = &[
    crate::watch::CONTROLLER,
    crate::host::CONTROLLER,
    crate::activity::CONTROLLER,
    crate::placement::CONTROLLER,
    crate::huge_pages::CONTROLLER,
    crate::classes::CONTROLLER,
    crate::memory_guard::CONTROLLER,
    crate::standby::CONTROLLER,
    crate::poolers::CONTROLLER,
    crate::packets::CONTROLLER,
    crate::neighbours::CONTROLLER,
];

pub fn series(status: &Status) -> Vec<Series> {
    let of_controllers = REGISTRY.iter().flat_map(|controller| (controller.series)(status));
    clusters::report::series(status).into_iter().chain(of_controllers).collect()
}

pub fn facts(status: &Status) -> Vec<Fact> {
    let of_controllers = REGISTRY.iter().flat_map(|controller| (controller.facts)(status));
    clusters::report::facts(status).into_iter().chain(of_controllers).collect()
}
