"""Write the ISMRMRD XML header of data that came without one."""

from collections.abc import Mapping, Sequence

from ismrmrd import xsd


def encoding_space(matrix: Sequence[int], fov_mm: Sequence[float]) -> xsd.encodingSpaceType:
    """Return the space with this matrix and field of view, each given along x, y and z."""
    return xsd.encodingSpaceType(
        matrixSize=xsd.matrixSizeType(**dict(zip("xyz", map(int, matrix), strict=True))),
        fieldOfView_mm=xsd.fieldOfViewMm(**dict(zip("xyz", map(float, fov_mm), strict=True))),
    )


def user_parameters(values: Mapping[str, float | str]) -> xsd.userParametersType:
    """Return ``values`` as long, double and string parameters, by their type."""
    parameters = xsd.userParametersType()
    for name, value in values.items():
        if isinstance(value, str):
            parameters.userParameterString.append(xsd.userParameterStringType(name=name, value=value))
        elif isinstance(value, int):
            parameters.userParameterLong.append(xsd.userParameterLongType(name=name, value=value))
        else:
            parameters.userParameterDouble.append(xsd.userParameterDoubleType(name=name, value=value))
    return parameters


def encoding_parameters(venc_cm_s: Sequence[float], directions: Sequence[str], count: int) -> dict[str, float | str]:
    """Return the user parameters that state ``count`` velocity directions. A single VENC stands for all of them."""
    vencs = list(venc_cm_s) * count if len(venc_cm_s) == 1 else venc_cm_s
    parameters: dict[str, float | str] = {f"VENC_{number}": float(venc) for number, venc in enumerate(vencs)}
    if directions:
        parameters["VelocityDirections"] = ",".join(directions)
    return parameters
