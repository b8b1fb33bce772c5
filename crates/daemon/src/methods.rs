//! The daemon's own methods. Here alone their parameters and results are converted from and to JSON.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use control_api::job::JobId;
use control_api::methods::{self as api, Method};
use control_api::text::suggest;
use control_api::{ApplyParams, ChangeError, DAEMON, EditParams, Outcome};
use engine::topology::{Id, Name, Problem, Topology};
use engine::{ChangeOptions, Consent, Engine, Registry, Request, Session};
use resources::Methods;
use rpc::{Error, Params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::{Daemon, metrics, upgrade};

/// Calls of one class wait only for each other's threads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Class {
    /// The method never waits for storage.
    Report,
    /// The method may wait for storage, but not for a change.
    Query,
    /// The method moves a disk's data, and so waits for storage all the time.
    Transfer,
    /// The method may wait for other changes.
    Change,
}

/// What a method has returned.
pub(crate) struct Reply {
    pub(crate) result: Json,
    /// A job that must be done before the caller gets the result.
    pub(crate) awaited_job: Option<JobId>,
}

impl From<Json> for Reply {
    fn from(result: Json) -> Self {
        Self { result, awaited_job: None }
    }
}

type Handler = dyn Fn(&Daemon, &Params) -> Result<Reply, Error> + Send + Sync;

pub(crate) struct Route {
    name: &'static str,
    pub(crate) class: Class,
    pub(crate) handler: Arc<Handler>,
}

/// Every method but SPDK's and `job_wait`, which has no thread.
pub(crate) struct Routes(Vec<Route>);

impl Routes {
    pub(crate) fn new() -> Self {
        let mut routes = Self(Vec::new());
        routes.report(api::STATUS, |engine| Ok(engine.status()));
        routes.report(api::STATS, |engine| Ok(engine.stats()));
        routes.report(api::CONFIG, |engine| Ok(engine.declared().topology.write()));
        routes.report(api::METRICS, |engine| {
            metrics::text(&engine.status(), &engine.stats()).map_err(internal)
        });
        routes.add(api::APPLY, Class::Change, |daemon, params| Ok(apply(&daemon.engine, params)?));
        for method in [api::CREATE, api::SET, api::DELETE] {
            let name = method.name;
            routes
                .add(method, Class::Change, move |it, params| Ok(edit(&it.engine, name, params)?));
        }
        routes.add(api::UPGRADE, Class::Change, upgrade::upgrade);
        routes.report(api::job::LIST, |engine| Ok(engine.jobs.list()));
        routes.add(api::job::STATUS, Class::Report, |it, job| Ok(it.engine.jobs.get(job.id)?));
        routes.add(api::job::CANCEL, Class::Query, |it, job| Ok(it.engine.jobs.cancel(job.id)?));
        resources::register_methods(&mut routes);
        routes
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Route> {
        self.0.iter().find(|route| route.name == name)
    }

    /// The error for a method that there is not.
    pub(crate) fn not_found(&self, name: &str) -> Error {
        let known: Vec<_> =
            self.0.iter().map(|route| route.name).chain([api::job::WAIT.name]).collect();
        let message = format!("{}; {}", Error::method_not_found(name), suggest(name, &known));
        Error::new(Error::METHOD_NOT_FOUND, message)
    }

    fn report<R: Serialize + 'static>(
        &mut self,
        method: Method<api::NoParams, R>,
        report: fn(&Engine) -> Result<R, Error>,
    ) {
        self.push(method.name, Class::Report, move |daemon, _| to_reply(report(&daemon.engine)?));
    }

    fn add<P: DeserializeOwned, R: Serialize>(
        &mut self,
        method: Method<P, R>,
        class: Class,
        handler: impl Fn(&Daemon, P) -> Result<R, Error> + Send + Sync + 'static,
    ) {
        self.push(method.name, class, move |it, params| to_reply(handler(it, params.parse()?)?));
    }

    fn push(
        &mut self,
        name: &'static str,
        class: Class,
        handler: impl Fn(&Daemon, &Params) -> Result<Reply, Error> + Send + Sync + 'static,
    ) {
        self.0.push(Route { name, class, handler: Arc::new(handler) });
    }
}

impl Methods for Routes {
    fn query<P: DeserializeOwned + 'static, R: Serialize + 'static>(
        &mut self,
        method: Method<P, R>,
        handler: fn(&Engine, P) -> Result<R, ChangeError>,
    ) {
        self.add(method, Class::Query, move |daemon, params| Ok(handler(&daemon.engine, params)?));
    }

    fn transfer<P: DeserializeOwned + 'static, R: Serialize + 'static>(
        &mut self,
        method: Method<P, R>,
        handler: fn(&Engine, P, Option<BorrowedFd<'_>>) -> Result<R, ChangeError>,
    ) {
        self.push(method.name, Class::Transfer, move |daemon, params| {
            to_reply(handler(&daemon.engine, params.parse()?, params.descriptor())?)
        });
    }

    fn change<P: DeserializeOwned + 'static, R: Serialize + 'static>(
        &mut self,
        method: Method<P, R>,
        handler: fn(&mut Session, P) -> Result<R, ChangeError>,
    ) {
        self.push(method.name, Class::Change, move |daemon, params| {
            let params = params.parse()?;
            daemon.engine.ensure_active()?;
            let mut session = daemon.engine.session();
            let reply = to_reply(handler(&mut session, params)?)?;
            Ok(Reply { awaited_job: session.awaited_job(), ..reply })
        });
    }
}

pub(crate) fn to_reply(result: impl Serialize) -> Result<Reply, Error> {
    serde_json::to_value(result).map(Reply::from).map_err(internal)
}

fn internal(error: impl ToString) -> Error {
    Error::new(Error::INTERNAL, error.to_string())
}

fn apply(engine: &Engine, params: ApplyParams) -> Result<Outcome, ChangeError> {
    let ApplyParams { topology, file, prune, dry_run, force, erase, adopt } = params;
    let topology =
        Topology::read(engine.registry(), &topology, None).map_err(ChangeError::Invalid)?;
    let consent = Consent { erase, adopt };
    let options = ChangeOptions { dry_run, force, consent };
    match file {
        Some(file) => engine.session().apply_file(&file, topology, prune, options),
        None => engine.change(Request::Apply { topology, prune }, options),
    }
}

/// `create`, `set` or `delete`.
fn edit(engine: &Engine, method: &str, params: EditParams) -> Result<Outcome, ChangeError> {
    let consent = Consent { erase: params.erase.clone(), adopt: params.adopt.clone() };
    let (dry_run, force) = (params.dry_run, params.force);
    let options = ChangeOptions { dry_run, force, consent };
    let request = request(engine.registry(), method, params);
    engine.change(request.map_err(|problem| ChangeError::Invalid(problem.into()))?, options)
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
