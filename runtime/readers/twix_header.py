"""The protocol of a Siemens measurement as an ISMRMRD header."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ismrmrd import xsd

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.limits import MAX_ENCODINGS
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.mrd_header import encoding_space, user_parameters

PROPOSED_DIRECTIONS = "ProposedVelocityDirections"
"""The user parameter that holds the protocol's axes. They have no signs, so they never count as stated."""
FLOW_AXES = {1: "phase", 2: "read", 4: "slice"}
"""The axis that each value of ``nDir`` stands for. Gadgetron reads 1 and 2 in this way."""
MAXWELL_COEFFICIENTS = 16

# The codes of the protocol, as the stylesheet of siemens_to_ismrmrd reads them.
THREE_DIMENSIONS = 4
RETRO_GATING = 8
NO_SIGNAL, BREATHING_SIGNAL = 1, 16
TRAJECTORIES = {1: "cartesian", 2: "radial", 4: "spiral"}
CALIBRATION_MODES = {
    2: "embedded",
    4: "separate",
    8: "separate",
    16: "interleaved",
    32: "interleaved",
    64: "interleaved",
}
SEXES = {1: "F", 2: "M", 3: "O"}

BUFFERS = ("MeasYaps", "Dicom", "Config", "Meas")
"""The parts of a measurement's header, in the order in which a name is looked up. The first holds the protocol."""


class Protocol:
    """The values in a measurement's header, by paths such as ``sSliceArray.asSlice.0.dThickness``."""

    def __init__(self, buffers: Mapping[str, Any]) -> None:
        self._buffers = [buffers[name] for name in BUFFERS if name in buffers]

    def _find(self, path: str) -> Any:
        for value in self._buffers:
            try:
                for part in path.split("."):
                    value = value[int(part) if part.isdigit() else part]
            except (LookupError, TypeError):
                continue
            if value not in ("", []):
                return value
        return None

    def text(self, path: str) -> str | None:
        """Return the value as text that XML can hold, or None if the header lacks it."""
        if (value := self._find(path)) is None:
            return None
        # twixtools makes a float of any text that looks like a number.
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        return "".join(filter(str.isprintable, text))

    def number(self, path: str) -> float:
        """Return the value, or 0 if it is absent: the scanner leaves zeros out."""
        text = self.text(path) or "0"
        try:
            number = float.fromhex(text) if text.startswith("0x") else float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise FlowError(f"the twix protocol's {path} is not a number; the file is damaged")
        return number

    def integer(self, path: str) -> int:
        return round(self.number(path))


def twix_header(protocol: Protocol, centre_line: int, centre_partition: int) -> bytes:
    """Return the header of a measurement whose readouts name this line and partition as the centre of k-space."""
    header = xsd.ismrmrdHeader(
        subjectInformation=_subject(protocol),
        studyInformation=_study(protocol),
        measurementInformation=_measurement(protocol),
        acquisitionSystemInformation=xsd.acquisitionSystemInformationType(
            systemVendor="SIEMENS",
            systemModel=protocol.text("ManufacturersModelName"),
            systemFieldStrength_T=protocol.number("flMagneticFieldStrength") or None,
            institutionName=protocol.text("InstitutionName"),
        ),
        experimentalConditions=xsd.experimentalConditionsType(H1resonanceFrequency_Hz=protocol.integer("lFrequency")),
        encoding=[_encoding(protocol, centre_line, centre_partition)],
        sequenceParameters=xsd.sequenceParametersType(
            TR=[protocol.number("alTR.0") / 1000],
            TE=[protocol.number("alTE.0") / 1000],
            flipAngle_deg=[protocol.number("adFlipAngleDegree.0")],
        ),
        userParameters=user_parameters(_flow_parameters(protocol) | _gating_parameters(protocol)),
    )
    return xsd.ToXML(header, encoding="utf-8").encode()


def direction_proposal(header: Header) -> str:
    """Return a sentence that offers the protocol's velocity directions for the user to confirm, if it has any."""
    axes = header.user_parameters.get(PROPOSED_DIRECTIONS, "")
    # The header may come from anywhere, so only known names are repeated.
    if "VelocityDirections" in header.user_parameters or not set(axes.split(",")) <= set(FLOW_AXES.values()):
        return ""
    return (
        f"The protocol proposes --directions {axes}. It states no signs: check each against a known flow, and put - "
        "before any that is reversed"
    )


def edited_header(header_xml: bytes, parameters: Mapping[str, float | str], *, keep_patient: bool) -> bytes:
    """Return a header that ``twix_header`` made, with more text ``parameters``, and without the patient unless kept."""
    header = xsd.CreateFromDocument(header_xml)
    header.userParameters.userParameterString += user_parameters(parameters).userParameterString
    if not keep_patient:
        header.subjectInformation = header.studyInformation = None
    return xsd.ToXML(header, encoding="utf-8").encode()


def _encoding(protocol: Protocol, centre_line: int, centre_partition: int) -> xsd.encodingType:
    """Sizes that the protocol lacks stay 0, which is refused only in the measurement that is reconstructed."""
    is_3d = protocol.integer("sKSpace.ucDimension") == THREE_DIMENSIONS
    columns, lines = protocol.integer("sKSpace.lBaseResolution"), protocol.integer("sKSpace.lPhaseEncodingLines")
    # A 2D protocol keeps the partitions that it would have in 3D.
    partitions = protocol.integer("sKSpace.lPartitions") if is_3d else 1
    images = protocol.integer("sKSpace.lImagesPerSlab") if is_3d else 1
    read_mm, phase_mm, slab_mm = (
        protocol.number(f"sSliceArray.asSlice.0.{name}") for name in ("dReadoutFOV", "dPhaseFOV", "dThickness")
    )
    rows = round(columns * phase_mm / read_mm) if read_mm else 0  # The scanner's pixels are square.

    read_factor = protocol.number("flReadoutOSFactor") or 2  # The readouts' length corrects this if it is wrong.
    phase_factor = 1 + (protocol.number("sKSpace.dPhaseOversamplingForDialog") or protocol.number("phaseOversampling"))
    slab_factor = 1 + protocol.number("sKSpace.dSliceOversamplingForDialog") if is_3d else 1

    def up_to(count: int, centre: int = 0) -> xsd.limitType:
        return xsd.limitType(maximum=max(count, 1) - 1, center=centre)

    return xsd.encodingType(
        encodedSpace=encoding_space(
            (round(columns * read_factor), lines, partitions),
            (read_mm * read_factor, phase_mm * phase_factor, slab_mm * slab_factor),
        ),
        reconSpace=encoding_space((columns, rows, images), (read_mm, phase_mm, slab_mm)),
        encodingLimits=xsd.encodingLimitsType(
            kspace_encoding_step_1=up_to(lines, centre_line or lines // 2),
            kspace_encoding_step_2=up_to(partitions, (centre_partition or partitions // 2) if is_3d else 0),
            slice=up_to(protocol.integer("sSliceArray.lSize")),
            contrast=up_to(protocol.integer("lContrasts")),
            phase=up_to(protocol.integer("sPhysioImaging.lPhases")),
            set=up_to(protocol.integer("iNSet")),
        ),
        trajectory=xsd.trajectoryType(TRAJECTORIES.get(protocol.integer("sKSpace.ucTrajectory") or 1, "other")),
        parallelImaging=xsd.parallelImagingType(
            accelerationFactor=xsd.accelerationFactorType(
                kspace_encoding_step_1=protocol.integer("sPat.lAccelFactPE") or 1,
                kspace_encoding_step_2=protocol.integer("sPat.lAccelFact3D") or 1,
            ),
            calibrationMode=xsd.calibrationModeType(
                CALIBRATION_MODES.get(protocol.integer("sPat.ucRefScanMode"), "other")
            ),
        ),
    )


def _flow_parameters(protocol: Protocol) -> dict[str, float | str]:
    parameters: dict[str, float | str] = {}
    axes = []
    for number in range(min(protocol.integer("sAngio.sFlowArray.lSize"), MAX_ENCODINGS)):
        element = f"sAngio.sFlowArray.asElm.{number}"
        if venc_cm_s := protocol.integer(f"{element}.nVelocity"):
            parameters[f"VENC_{number}"] = venc_cm_s
        axes.append(FLOW_AXES.get(protocol.integer(f"{element}.nDir"), ""))
    if axes and all(axes):
        parameters[PROPOSED_DIRECTIONS] = ",".join(axes)
    for number in range(MAXWELL_COEFFICIENTS):
        if coefficient := protocol.number(f"aflMaxwellCoefficients.{number}"):
            parameters[f"MaxwellCoefficient_{number}"] = coefficient
    return parameters


def _gating_parameters(protocol: Protocol) -> dict[str, float | str]:
    """Every protocol holds a number of retro-gated images, but it counts only under retrospective cardiac gating."""
    is_cardiac = protocol.integer("sPhysioImaging.lSignal1") not in (NO_SIGNAL, BREATHING_SIGNAL)
    if is_cardiac and protocol.integer("sPhysioImaging.lMethod1") == RETRO_GATING:
        return {"RetroGatedImages": protocol.integer("sPhysioImaging.lRetroGatedImages")}
    return {}


def _measurement(protocol: Protocol) -> xsd.measurementInformationType | None:
    # The schema allows no measurement without the patient's position, and the Maxwell correction relies on it.
    if (position := protocol.text("tPatientPosition")) not in [each.value for each in xsd.patientPositionType]:
        return None
    return xsd.measurementInformationType(
        measurementID="_".join(protocol.text(name) or "0" for name in ("DeviceSerialNumber", "StudyLOID", "MeasUID")),
        patientPosition=xsd.patientPositionType(position),
        protocolName=protocol.text("tProtocolName"),
        frameOfReferenceUID=protocol.text("tFrameOfReference"),
    )


def _subject(protocol: Protocol) -> xsd.subjectInformationType:
    return xsd.subjectInformationType(
        patientName=protocol.text("tPatientName"),
        patientID=protocol.text("PatientID"),
        patientBirthdate=_date(r"^", protocol.text("PatientBirthDay")),
        patientGender=SEXES.get(protocol.integer("lPatientSex")),
    )


def _study(protocol: Protocol) -> xsd.studyInformationType:
    """The protocol states no date, but the scanner builds the day into the UID of the frame of reference."""
    return xsd.studyInformationType(studyDate=_date(r"\.", protocol.text("tFrameOfReference")))


def _date(prefix: str, text: str | None) -> str | None:
    """Return the first date in ``text`` that follows the pattern ``prefix``, as XML writes dates."""
    found = re.search(prefix + r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])", text or "")
    return "-".join(found.groups()) if found else None
