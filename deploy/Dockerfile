# The retrieval service. The build context is the repository's root.
FROM python:3.14-slim

# "[cuda]" adds NVIDIA's libraries. The driver comes from the host.
ARG EXTRAS=""
COPY . /source
RUN pip install --no-cache-dir --only-binary :all: --constraint /source/constraints.txt "/source${EXTRAS}"

# The settings, keys, pictures, library and downloaded models are all in this one volume.
ENV HOME=/lab
WORKDIR /lab
USER 1000:1000
ENTRYPOINT ["affectloop"]
CMD ["serve", "--config", "lab.toml"]
