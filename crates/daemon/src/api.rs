//! The methods on the control socket.

use std::sync::Arc;

use control_api::errors::invalid;
use control_api::text::suggest;
use control_api::{ApplyParams, DAEMON, EditParams};
use engine::topology::{Id, Name, Problem, Topology};
use engine::{ChangeOptions, Consent, Engine, Registry, Request};
use resources::Method;
use rpc::{Error, Handler, Params};
use serde_json::{Value as Json, json};
use tokio::sync::Semaphore;

use crate::spdk::Spdk;
use crate::threads::{self, ThreadError};
use crate::{Daemon, upgrade};

const METHODS: [&str; 8] =
    ["status", "stats", "config", "apply", "create", "set", "delete", "upgrade"];

/// How many calls of each class have a thread at once. The rest wait for their turn.
const MAX_REPORTS: usize = 8;
const MAX_QUERIES: usize = 32;
const MAX_CHANGES: usize = 128;

pub(super) struct Api {
    daemon: Arc<Daemon>,
    /// For `status`, `stats` and `config`, which never wait for storage.
    reports: Arc<Semaphore>,
    queries: Arc<Semaphore>,
    changes: Arc<Semaphore>,
}

impl Handler for Api {
    async fn call(&self, method: &str, params: Params) -> Result<Json, Error> {
        let registry = self.daemon.engine.registry();
        match method {
            "status" => self.report(|engine| json!(engine.status())).await,
            "stats" => self.report(|engine| json!(engine.stats())).await,
            "config" => self.report(|engine| engine.declared().topology.write()).await,
            "apply" => {
                let ApplyParams { topology, prune, dry_run, force, erase, adopt } =
                    params.parse()?;
                let topology = Topology::read(registry, &topology, None).map_err(invalid)?;
                let consent = Consent { erase, adopt };
                let options = ChangeOptions { dry_run, force, consent, ..ChangeOptions::default() };
                self.change(Request::Apply { topology, prune }, options).await
            }
            "create" | "set" | "delete" => {
                let params: EditParams = params.parse()?;
                let consent = Consent { erase: params.erase.clone(), adopt: params.adopt.clone() };
                let (dry_run, force) = (params.dry_run, params.force);
                let options = ChangeOptions { dry_run, force, consent, ..ChangeOptions::default() };
                self.change(request(registry, method, params).map_err(invalid)?, options).await
            }
            "upgrade" => self.run(&self.changes, |daemon| upgrade::upgrade(daemon, params)).await,
            _ => self.call_other(method, params).await,
        }
    }
}

impl Api {
    pub(super) fn new(daemon: Arc<Daemon>) -> Self {
        let [reports, queries, changes] =
            [MAX_REPORTS, MAX_QUERIES, MAX_CHANGES].map(|most| Arc::new(Semaphore::new(most)));
        Self { daemon, reports, queries, changes }
    }

    async fn call_other(&self, name: &str, params: Params) -> Result<Json, Error> {
        let others = resources::METHODS.concat();
        match others.iter().find(|method| method.name() == name) {
            Some(&Method::Query(_, answer)) => {
                self.run(&self.queries, move |daemon| answer(&daemon.engine, params)).await
            }
            Some(&Method::Change(_, act)) => {
                self.daemon.engine.ensure_active()?;
                self.run(&self.changes, move |daemon| act(&mut daemon.engine.session(), params))
                    .await
            }
            None if Spdk::is_change(name) => {
                self.daemon.engine.ensure_active()?;
                let name = name.to_owned();
                let change =
                    move |it: &Daemon| it.spdk.change(&mut it.engine.session(), &name, &params);
                self.run(&self.changes, change).await
            }
            None if Spdk::knows(name) => {
                let name = name.to_owned();
                self.run(&self.queries, move |it| it.spdk.query(&it.engine, &name, &params)).await
            }
            None => {
                let known: Vec<_> =
                    METHODS.into_iter().chain(others.iter().map(Method::name)).collect();
                let message =
                    format!("{}; {}", Error::method_not_found(name), suggest(name, &known));
                Err(Error::new(Error::METHOD_NOT_FOUND, message))
            }
        }
    }

    /// A report is made even if no thread can be had, since that is when it is most needed.
    async fn report(&self, report: fn(&Engine) -> Json) -> Result<Json, Error> {
        let (_permit, engine) = (self.reports.acquire().await, self.daemon.engine.clone());
        threads::run_anyway(move || report(&engine)).await.map_err(refusal)
    }

    async fn change(&self, request: Request, options: ChangeOptions) -> Result<Json, Error> {
        self.run(&self.changes, |it| Ok(json!(it.engine.change(request, options)?))).await
    }

    async fn run(
        &self,
        class: &Arc<Semaphore>,
        call: impl FnOnce(&Daemon) -> Result<Json, Error> + Send + 'static,
    ) -> Result<Json, Error> {
        let (permit, daemon) = (class.clone().acquire_owned().await, self.daemon.clone());
        let run = move || {
            let _permit = permit;
            call(&daemon)
        };
        threads::run(run).await.map_err(refusal)?
    }
}

fn refusal(error: ThreadError) -> Error {
    match error {
        ThreadError::Spawn(_) => Problem::from_error(error).into(),
        ThreadError::Panicked => Error::new(Error::INTERNAL, error.to_string()),
    }
}

/// The request that `create`, `set` or `delete` makes.
fn request(registry: &Registry, method: &str, params: EditParams) -> Result<Request, Problem> {
    let keys = params.spec;
    if method == "set" && params.kind.eq_ignore_ascii_case(DAEMON) {
        return Ok(Request::Tune { keys });
    }
    let (section, kind) = match registry.kind(&params.kind).filter(|_| method != "create") {
        Some((section, kind)) => (section, Some(kind.name)),
        None => (registry.section(&params.kind)?, None),
    };
    let id = Id { section, name: Name::new(&params.name)? };
    Ok(match method {
        "create" => Request::Create { id, keys },
        "set" => Request::Set { id, kind, keys },
        _ => Request::Delete { id, kind },
    })
}
