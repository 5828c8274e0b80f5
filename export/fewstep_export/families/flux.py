"""FLUX.1 schnell, dev and Kontext."""

from fewstep.errors import RequestError
from fewstep.manifest.model import Defaults, Editing, Guidance, References
from fewstep_export.controlnets.flux import flux_controlnet
from fewstep_export.families.parts import ExportJob, Parts, require_fit
from fewstep_export.networks import flux as network
from fewstep_export.networks.t5 import T5Config
from fewstep_export.schedulers import read_flow_scheduler

# The sizes that Kontext was trained on, in portrait. Each may also be transposed.
KONTEXT_SIZES = (
    (672, 1568),
    (688, 1504),
    (720, 1456),
    (752, 1392),
    (800, 1328),
    (832, 1248),
    (880, 1184),
    (944, 1104),
    (1024, 1024),
)


def kontext(job: ExportJob) -> Parts:
    if job.controlnets:
        raise RequestError("Kontext takes no ControlNet. Drop --controlnet, or export FLUX.1-dev.")
    sizes = tuple(sorted({*KONTEXT_SIZES, *(size[::-1] for size in KONTEXT_SIZES)}))
    patch_pixels = (job.autoencoder().scale * network.PATCH) ** 2
    return flux(job, References(1, max(width * height for width, height in sizes) // patch_pixels, sizes))


def flux(job: ExportJob, references: References | None = None) -> Parts:
    if not job.use_t5:
        raise RequestError("FLUX reads its prompt through T5, so it cannot be left out. Drop --no-t5.")
    checkpoint = job.checkpoint
    schedule, sampler, spacing, _ = read_flow_scheduler(checkpoint, job.sampler, "even")
    transformer, vae = checkpoint.config("transformer", network.FluxConfig), job.autoencoder()
    clip, t5 = job.clip_config(0), checkpoint.config("text_encoder_2", T5Config)
    require_fit(
        "transformer",
        transformer,
        in_channels=vae.latent_channels * network.PATCH**2,
        out_channels=transformer.out_channels and transformer.in_channels,
        pooled_projection_dim=clip.hidden_size,
        joint_attention_dim=t5.d_model,
    )

    encoders = [job.clip("clip_l", 0, clip, None, "plain"), job.t5(1, t5)]
    denoisers = network.flux(
        transformer, job.weights("transformer"), job.dtype, controlled=bool(job.controlnets), references=references
    )
    controlnets = {
        name: flux_controlnet(each, transformer, vae.scale, job.dtype) for name, each in job.controlnets.items()
    }
    latent, graphs = job.latent_space(vae, network.PATCH, network.SIDES, packed=True)
    # Of the published models, only the four-step one has no guidance embedding.
    steps, scale = (28, 3.5) if transformer.guidance_embeds else (4, 0.0)
    guidance: Guidance = "embedded" if transformer.guidance_embeds else "none"
    defaults = Defaults(128 * vae.scale, 128 * vae.scale, steps, scale, sampler, 512, spacing)
    family, editing = (
        ("flux-kontext", Editing(0.6, 1.0, references=references)) if references else ("flux", Editing(0.6, 0.6))
    )
    parts = Parts(family, encoders, denoisers + graphs, latent, schedule, guidance, editing, defaults)
    emphasis = (("t5",),)  # as in Forge, the fork of the WebUI that runs FLUX
    return parts._replace(emphasis=emphasis, controlnets=controlnets)
